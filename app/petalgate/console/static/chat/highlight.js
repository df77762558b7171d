// Tints the comments, strings, numbers and keywords that common languages share.
// It runs here because a full lexer can take seconds on odd text, and in the gateway that would stall every stream.

import { h } from "../dom.js";

const COMMENTS = [
  [/^(py(thon)?3?|(ba|z)?sh|shell|ruby|r|perl|ya?ml|toml)$/i, /(?<!\S)#.*/],
  [/^(jsx?|javascript|tsx?|typescript|json|c|cpp|c\+\+|csharp|java|kotlin|go|rust|swift|php)$/i, /\/\/.*|\/\*[^]*?(?:\*\/|$)/],
];
const STRING = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<![\w&<])'(?:\\.|[^'\\\n])*'?/;
const NUMBER = /\b\d[\w.]*/;
const KEYWORDS = `and as async await break case catch class const continue def do done elif else enum except export false False fi
  finally fn for from func function if impl import in is lambda let match new nil None not null or package pass private pub public
  raise return static struct switch then throw true True try var void while with yield`.split(/\s+/);

export function highlight(code, language) {
  const comment = COMMENTS.find(([names]) => names.test(language))?.[1];
  if (!comment) return [code];
  const kinds = { comment: comment.source, string: STRING.source, number: NUMBER.source, keyword: `\\b(?:${KEYWORDS.join("|")})\\b` };
  const pattern = new RegExp(Object.entries(kinds).map(([kind, source]) => `(?<${kind}>${source})`).join("|"), "g");
  const pieces = [];
  let end = 0;
  for (const { 0: text, index, groups } of code.matchAll(pattern)) {
    pieces.push(code.slice(end, index), h("span", { class: Object.keys(groups).find((kind) => groups[kind]) }, text));
    end = index + text.length;
  }
  return [...pieces, code.slice(end)];
}
