"""The base of the JSON files that users keep. Each states the version of its format."""

import json
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

from torchkiln.errors import KilnError
from torchkiln.files import write_text

StoredType = TypeVar("StoredType", bound="Stored")


class Stored(BaseModel):
    title: ClassVar[str]
    format_version: int = 1

    @classmethod
    def read(cls: type[StoredType], file: Path) -> StoredType:
        return cls.parse(file.read_bytes(), file)

    @classmethod
    def parse(cls: type[StoredType], data: bytes, file: Path) -> StoredType:
        """`file` is where the data is from."""
        try:
            document = json.loads(data)
            found = Stored.model_validate(document).format_version
            if found > cls.model_fields["format_version"].default:
                raise KilnError(f"{file} is a {cls.title} of format {found}. Upgrade torchkiln to read it.")
            return cls.model_validate(document)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the document"
            raise KilnError(f"{file} is not a {cls.title}: {place}: {problem['msg']}.") from error
        except ValueError as error:
            raise KilnError(f"{file} is not a {cls.title}: {error}.") from error

    def write(self, file: Path) -> None:
        write_text(file, self.model_dump_json(indent=1) + "\n")
