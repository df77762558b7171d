"""Prints, one on each line, the flags, variables, routes and gRPC fields of the Petalgate that it runs on."""

import contextlib
import os
from unittest import mock

import click
from google.protobuf import descriptor_pb2

# The release's spellings, which both sides have.
from petalgate.api.app import create_routes

from petalgate.cli import root_command
from petalgate_proto.v1 import localai_pb2, node_pb2, worker_pb2


class RecordingEnvironment(dict):
    """Notes each option's variable that is read, and gives a value that no command can start with."""

    def __init__(self):
        super().__init__(os.environ)
        self.read = set()

    def get(self, key, default=None):
        if not key.startswith("PETALGATE_"):
            return super().get(key, default)
        self.read.add(key)
        return None if key == "PETALGATE_CONFIG" else "\0"


def options(command, name="petalgate"):
    yield f"command {name}"
    if isinstance(command, click.Group):
        for word, subcommand in command.commands.items():
            yield from options(subcommand, f"{name} {word}")
        return
    for parameter in command.params:
        for spelling in parameter.opts + parameter.secondary_opts:
            yield f"flag {name} {spelling}"
            if parameter.multiple:
                yield f"flag {name} {spelling} ..."
    with (
        mock.patch("os.environ", RecordingEnvironment()) as environment,
        contextlib.suppress(Exception),
        contextlib.redirect_stdout(None),
    ):
        command.main([], standalone_mode=False)
    yield from (f"variable {name} {variable}" for variable in environment.read)


def fields(schema, components, path, seen=()):
    """The path of each property, whatever the schemas on the way are called."""
    if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in seen:
        yield from fields(components[name], components, path, (*seen, name))
    for key, value in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from fields(value, components, f"{path}.{key}", seen)
    for part in [*schema.get("anyOf", []), *schema.get("oneOf", []), schema.get("items")]:
        if part:
            yield from fields(part, components, path, seen)


def routes():
    app = create_routes()
    for route in app.routes:
        for each in getattr(route, "original_router", route).__dict__.get("routes", [route]):
            yield from (
                f"route {method} {each.path_format}" for method in getattr(each, "methods", ["mount"])
            )
    api = app.openapi()
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            yield from (
                f"parameter {method} {path} {each['name']}" for each in operation.get("parameters", [])
            )
            for side, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                for content in body.get("content", {}).values():
                    root = f"field {method} {path} {side}"
                    yield from fields(content.get("schema", {}), api["components"]["schemas"], root)


def protocols():
    for module in (worker_pb2, node_pb2, localai_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        groups = [(each.name, each.field) for each in file.message_type]
        groups += [(each.name, each.value) for each in file.enum_type]
        groups += [(each.name, each.method) for each in file.service]
        for name, members in groups:
            yield from (f"grpc {file.package}.{name} {' '.join(str(member).split())}" for member in members)


print("\n".join(sorted({*options(root_command()), *routes(), *protocols()})))
