"""What all stored models share. A file may have been damaged or edited, so each is checked."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

LARGEST = 1e15  # sums and products of smaller numbers stay finite

Number = Annotated[float, Field(gt=-LARGEST, lt=LARGEST)]
Amount = Annotated[float, Field(ge=0, lt=LARGEST)]
Positive = Annotated[float, Field(gt=1 / LARGEST, lt=LARGEST)]
Count = Annotated[int, Field(ge=0, lt=LARGEST)]


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
