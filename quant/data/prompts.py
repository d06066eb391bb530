"""The prompts from which a model writes the `mixed` text. Any change to them changes that text's identity."""

from typing import NamedTuple


class Prompts(NamedTuple):
    """The ways to start one kind of text. In each list, the first is for testing and the second for validation."""

    requests: tuple[str, ...] = ()
    """A user's messages, which the model answers."""
    openings: tuple[str, ...] = ()
    """The first words of documents, which the model continues."""


SYSTEM_MESSAGES = (
    "You are a helpful assistant.",
    "Answer clearly.",
    "You are a patient expert.",
    "Be accurate and friendly.",
    "Help the user with their work.",
)

_CALL = "Reply with one call in JSON."

CALIBRATED = {
    "chat": Prompts(
        requests=(
            "My neighbour's dog barks all night. How do I bring it up without a fight?",
            "I have a job interview tomorrow and I can't sleep. Any advice?",
            "hey! what should i cook tonight? i've got eggs, rice and not much else",
            "Pretend that you are a ship's captain, and tell me about your worst day.",
            "Hi, how are you? Do you ever get bored?",
            "Is it better to rent or to buy a flat? Give me the pros and cons.",
            "Write a short email that asks my manager for Friday off.",
            "You were wrong before. Why should I trust you now?",
            "Recommend three films for a rainy weekend, and say why.",
            "Plan two days in Lisbon for a family with a toddler.",
            "Tell me a joke, and then explain it.",
            "My knee hurts when I run. What could it be?",
        ),
        openings=(
            "Interviewer: So how did it all begin?\nGuest: Well, honestly,",
            "Customer: My parcel still hasn't come.\nAgent:",
            "A: Did you see the game last night?\nB: No! What happened?\nA:",
            "Re: anyone else having this problem??\n\nyeah same here,",
            "Q: What do you like to do at the weekend?\nA:",
        ),
    ),
    "prose": Prompts(
        requests=(
            "Write the opening of a mystery that is set in a lighthouse.",
            "Describe a street market at dawn, as a travel writer would.",
            "Write a scene in which two sisters argue about their father's house.",
            "Write a newspaper column against the four-day week.",
            "Review a jazz album that disappointed you.",
        ),
        openings=(
            "The letter had lain unopened for eleven years when",
            "I never meant to become a beekeeper.",
            '"You are late," said the old woman, and',
            "OTTAWA, March 4 - The government said on Tuesday that",
            "It is a common error of our age to suppose that",
            "The visitors were two goals down at half-time, but",
            "Shares in the company fell 7% after",
            "Chapter IV\n\nWhen the coach at length reached the inn,",
            "The episode opens with the crew",
            "Posted on 12 June 2014\n\nOk so this week was",
        ),
    ),
    "facts": Prompts(
        requests=(
            "Why did the Ottoman Empire decline?",
            "How does a vaccine train the immune system?",
            "Who was Marie Curie, and what did she discover?",
            "What causes inflation, and how do central banks fight it?",
            "Explain how a transistor works.",
            "What is the difference between Stoicism and Buddhism?",
        ),
        openings=(
            "The Danube is",
            "Photosynthesis is the process",
            "The Battle of Lepanto (7 October 1571) was",
            "Nina Simone (1933-2003) was an American",
            "The snow leopard (Panthera uncia) is",
            "Geography and climate\n\nThe province lies",
            "Abstract. We studied 412 patients with",
            "The game was released in Japan in 1998, and",
            "Early life and career\n\nHe was born in",
            "The ship was laid down in 1911 and",
            "The cathedral was built between",
            "In astronomy, a pulsar is",
        ),
    ),
    "code": Prompts(
        requests=(
            "Write a Python function that merges overlapping intervals.",
            "Write a Go program that counts the words of a file.",
            "Write SQL for the five customers who spent most last year.",
            "Write a bash script that backs up a folder and keeps seven copies.",
            "Implement a stack in C++ with templates.",
            "Write a React component for a login form.",
        ),
        openings=(
            "package main\n\nimport (\n",
            "module Billing\n  class Invoice\n    def",
            "import os\nimport re\n\n\nclass",
            "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
            "use std::collections::HashMap;\n\npub struct",
            "public final class OrderService {\n    private",
            "export async function fetchUser(id) {\n",
            '<!DOCTYPE html>\n<html lang="en">\n<head>',
            "namespace geo {\n\ntemplate <typename T>\n",
            "    /* Walk the list and free each node. */\n    for (",
            "## Installation\n\nTo build the library from source,",
        ),
    ),
    "mathematics": Prompts(
        requests=(
            "A train goes 180 km in 2.5 hours. How long does it take for 450 km?",
            "What is the chance of at least one six in four throws of a die?",
            "Solve 3x^2 - 14x + 8 = 0, step by step.",
            "Prove that the square root of 2 is irrational.",
            "A shop sells pens at $1.35 and pads at $4.20. What do 17 pens and 6 pads cost?",
            "Find the integral of x * ln(x).",
            "All cats are mammals, and no mammal is a fish. What follows? Reason it out.",
        ),
        openings=(
            "Theorem. Every bounded sequence has a convergent subsequence.\nProof.",
            "Example 3. Find the area of a triangle with sides",
            "\\begin{lemma}\nLet $G$ be a finite group",
            "Problem: Compute 847 * 36.\nSolution:",
            "The eigenvalues of the matrix $A =",
            "A ball is thrown upward at 14 m/s. Then",
        ),
    ),
    "tools": Prompts(
        requests=(
            f'Tool: {{"name": "convert", "parameters": ["amount", "from", "to"]}}\n{_CALL} 80 euros in yen?',
            f'Tool: {{"name": "set_alarm", "parameters": ["time", "label"]}}\n{_CALL} Wake me at 6:30.',
            f'Tool: {{"name": "get_weather", "parameters": ["city", "unit"]}}\n{_CALL} Is it cold in Oslo?',
            f"Tools: search(query), open_url(url).\n{_CALL} Who won the last Tour de France?",
            f"Tools: read_file(path), run(command).\n{_CALL} Why do the tests fail?",
            'The tool returned {"flights": [{"id": "LH402", "price": 612}]}. Tell me, and then call book(id).',
            "Extract the name, date and total as JSON: Invoice 2291 to Acme Ltd, 3 May, $1,840.50.",
        ),
        openings=(
            '{"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "',
            'POST /v1/orders HTTP/1.1\nContent-Type: application/json\n\n{"',
            '{"name": "send_email", "description": "',
            "Thought: I need to look this up.\nAction: search\nAction Input:",
            '<tool_call>\n{"name": "create_event", "arguments": {"',
        ),
    ),
    "languages": Prompts(
        requests=(
            "¿Cómo se prepara una buena paella?",
            "Perché il cielo è azzurro?",
            "Explique-moi les causes de la Révolution française.",
            "Wie schreibe ich eine gute Bewerbung?",
            "请介绍一下长城的历史。",
            "Translate into Portuguese: The meeting was moved to next week.",
            "Расскажи, как устроена Солнечная система.",
        ),
        openings=(
            "La ville de Lyon est située",
            "Nederland is een land dat",
            "Die Geschichte der Eisenbahn beginnt",
            "El gobierno anunció ayer que",
            "日本の四季は",
            "Il Rinascimento fu un periodo",
            "Um das Gerät einzurichten, müssen Sie zuerst",
            "Pour commencer, il faut savoir que",
            "Warszawa jest stolicą",
            "تعتبر اللغة العربية من",
            "한국의 전통 음식은",
            "भारत एक विशाल देश है",
        ),
    ),
}

UNSEEN = {
    "verse": Prompts(
        requests=("Write a ballad about a miner.", "Write a sonnet about the first snow."),
        openings=("The tide went out and left the boats\nLike", "[Verse 1]\nI drove all night"),
    ),
    "records": Prompts(
        requests=("Draft a clause that ends a lease early.", "Make a table of the planets' sizes and moons."),
        openings=("date,station,rain_mm,wind_kmh\n2021-03-01,", "Jan 14 03:12:07 kernel: usb 1-2:"),
    ),
}
"""Calibration never sees these kinds, so that validation and the test show how a model does on new ones."""
