"""Bounded, so that even a very small model finishes them."""

from typing import Literal

from pydantic import BaseModel, Field

QUESTION = "What is the weather in Oslo?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Place(BaseModel):
    """Looks up the weather in a city."""

    city: str = Field(max_length=16)
    unit: Literal["celsius", "fahrenheit"]


class Forecast(BaseModel):
    place: Place
    degrees: list[Literal[-5, 0, 5, 10]] = Field(min_length=1, max_length=3)
    chance_of_rain: int | None = Field(ge=0, le=100)


def weather_tool():
    """A function for an agent to call, and the places that it has been called for."""
    places = []

    def weather(place: Place) -> str:
        """Looks up the weather in a city."""
        places.append(place)
        return "Sunny, 5 degrees."

    return weather, places
