// A request of the chat, as a command or a program. The key itself is never in either.

import { hasKey } from "../api.js";

const KEY_VARIABLE = "PETALGATE_API_KEY";
const NOT_IN_SDK = ["top_k", "repetition_penalty"];

const baseUrl = () => new URL("v1", location.href).href;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
// JSON leaves these as they are, and a terminal would act on them.
const literal = (...given) =>
  JSON.stringify(...given).replace(/[\x7f-\x9f]/g, (control) => `\\u00${control.charCodeAt(0).toString(16)}`);
const withSystem = (system, messages) => (system ? [{ role: "system", content: system }, ...messages] : messages);

export function asCurl({ model, system, sampling }, messages) {
  const body = { model, messages: withSystem(system, messages), ...sampling, stream: true };
  return [
    `curl --no-buffer --globoff ${quoted(`${baseUrl()}/chat/completions`)}`,
    ...(hasKey() ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(literal(body, null, 2))}`,
  ].join(" \\\n  ");
}

export function asPython({ model = "", system, sampling }, messages) {
  // JSON's strings and numbers are also Python's.
  const dict = (entries) => `{${entries.map(([name, value]) => `${literal(name)}: ${literal(value)}`).join(", ")}}`;
  const options = Object.entries(sampling);
  const extras = options.filter(([name]) => NOT_IN_SDK.includes(name));
  return [
    ...(hasKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(baseUrl())}, api_key=${hasKey() ? `os.environ["${KEY_VARIABLE}"]` : '"unused"'})`,
    "stream = client.chat.completions.create(",
    `    model=${literal(model)},`,
    "    messages=[",
    ...withSystem(system, messages).map((message) => `        ${dict(Object.entries(message))},`),
    "    ],",
    ...options.filter((option) => !extras.includes(option)).map(([name, value]) => `    ${name}=${value},`),
    ...(extras.length ? [`    extra_body=${dict(extras)},`] : []),
    "    stream=True,",
    ")",
    "for chunk in stream:",
    '    print(chunk.choices[0].delta.content or "", end="", flush=True)',
    "",
  ].join("\n");
}
