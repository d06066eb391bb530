"""The prompts of `eval.answers`. No other text holds them, so calibration and searches never see them."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from quant.config.trial import digest
from quant.data.chats import Chat, Message

# Raise it whenever the same replies would give other figures.
VERSION = 1

# Most have a short answer, so that the original ends its reply within a few dozen tokens.
_REQUESTS = {
    "facts": (
        "What is the capital of Australia?",
        "Which planet is closest to the sun?",
        "Who wrote Pride and Prejudice?",
        "What is the chemical symbol for gold?",
        "In which year did the Berlin Wall fall?",
        "What is the largest ocean?",
        "Which organ makes insulin?",
        "What language is spoken in Brazil?",
        "Who painted The Starry Night?",
        "Which gas do people breathe out more of than they breathe in?",
        "On which continent is Mount Kilimanjaro?",
        "What does the abbreviation CPU stand for?",
    ),
    "mathematics": (
        "What is 17 plus 26?",
        "How many minutes are there in three hours?",
        "What is 12 times 12?",
        "Which is larger, 0.8 or 0.75?",
        "Mia has 15 stamps and gives away 6. How many are left?",
        "What is 25% of 80?",
        "What number comes next: 3, 6, 12, 24?",
        "Is 51 a prime number?",
        "If today is Tuesday, what day was it three days ago?",
        "A square has a side of 9 cm. What is its perimeter?",
        "Ben is taller than Ava, and Ava is taller than Joe. Who is the shortest?",
        "Write 3/8 as a decimal.",
    ),
    "instructions": (
        "Name three fruits, separated by commas.",
        "Answer yes or no: is a whale a fish?",
        "Correct the grammar: She don't like they're new house.",
        "Is this review positive or negative? The soup was cold and the waiter was rude.",
        "Put these words in alphabetical order: pear, drum, violet, anchor.",
        "Give one word that means the opposite of generous.",
        "Write this in capital letters: mind the gap",
        "Make this more polite: Send me the report now.",
        "Shorten this to five words: The museum will be closed for repairs until the end of June.",
        "Which city does this name? We changed trains in Utrecht and slept the rest of the way.",
        "Give the plural of mouse, child and knife.",
        "Count down from ten to one.",
    ),
    "code": (
        "Write one line of Python that reverses the string s.",
        "Which shell command shows the current folder?",
        "What does len([4, 5, 6]) return?",
        "Write a regular expression for exactly four digits.",
        "Which git command makes a new branch?",
        "Write a JSON object for a cat named Pip who is 3 years old.",
        "What does the HTTP status 404 mean?",
        "Write a CSS rule that makes every link red.",
        "Write a JavaScript function that says whether a number is even.",
        "Fix this line of Python: print('hello'",
        "What is the time complexity of binary search?",
        "Write a C function that returns the larger of two integers.",
    ),
    "chat": (
        "Thanks, that was all I needed. Goodbye!",
        "Suggest a name for a small bakery.",
        "In one sentence, why does ice float?",
        "Write a birthday greeting for a colleague.",
        "How long should I boil an egg?",
        "I just passed my driving test!",
        "Write a haiku about rain.",
        "My phone fell in the sink. What should I do first?",
        "Give me a slogan for a bicycle shop.",
        "Explain to a child what a shadow is.",
        "What should I pack for a night in a tent?",
        "Tell a very short story about a lost key.",
    ),
    "languages": (
        "Translate into French: Where is the station?",
        "¿Cuál es la capital de Perú?",
        "Translate into English: Ich habe meinen Schirm vergessen.",
        "Combien de jours y a-t-il dans une semaine ?",
        "How do you say thank you in Japanese?",
        "Welche Farbe hat eine reife Banane?",
        "一年有几个月？",
        "Translate into Spanish: The children are asleep.",
        "Qual è il fiume più lungo d'Italia?",
        "Сколько ног у паука?",
        "Which language is this? Dziękuję bardzo za pomoc.",
        "Qual é a moeda do Japão?",
    ),
}

# For each function: what it does, its one argument, and requests that call for it.
_FUNCTIONS = {
    "track_parcel": (
        "Finds a parcel.",
        "number",
        ("Where is parcel 88213?", "Has my parcel 50417 been delivered?", "Track 73306 for me."),
    ),
    "play_song": (
        "Plays a song.",
        "title",
        ("Play Yesterday.", "I want to hear Blue in Green.", "Put on the song Jolene."),
    ),
    "stock_price": (
        "Gives a share's price.",
        "symbol",
        ("What is IBM trading at?", "Get me the share price of SAP.", "How much is one KO share now?"),
    ),
    "add_to_list": (
        "Adds to the shopping list.",
        "item",
        ("Add oats to my shopping list.", "Put soap on the list.", "Note that we need to buy lemons."),
    ),
    "local_time": (
        "Gives the time in a city.",
        "city",
        ("What time is it in Lima?", "Tell me the time in Seoul.", "Is it already noon in Cairo?"),
    ),
    "call_contact": (
        "Phones a contact.",
        "person",
        ("Phone Maria.", "Get Dr Okafor on the line.", "Please ring my brother Tom."),
    ),
    "turn_off_light": (
        "Turns off a room's light.",
        "room",
        ("Turn off the kitchen light.", "Make the bedroom dark.", "I left the garage light on."),
    ),
    "cancel_order": (
        "Cancels an order.",
        "order",
        ("Cancel order A17.", "I no longer want order B52.", "Stop order C90 before it ships."),
    ),
}
_OFFERED = 3
_PLAIN_PER_CALL = 3

IDENTITY = digest([VERSION, _REQUESTS, _FUNCTIONS])


class Question(NamedTuple):
    """The turns that a model replies to, and the tools that it is offered."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    @property
    def functions(self) -> list[str]:
        """The names of the tools."""
        described = (tool.get("function", tool) for tool in self.tools or ())
        return [str(each["name"]) for each in described if isinstance(each, dict) and each.get("name")]


def built_in() -> list[Question]:
    """The kinds take turns, and every fourth offers tools."""
    plain = [Question(_asking(text)) for texts in zip(*_REQUESTS.values(), strict=True) for text in texts]
    groups = (plain[start::_PLAIN_PER_CALL] for start in range(_PLAIN_PER_CALL))
    return [each for turn in zip_longest(*groups, _with_tools()) for each in turn if each]


def from_chats(chats: Iterable[Chat]) -> Iterator[Question]:
    """Each chat up to its first tool call, or else up to its first reply to a user."""
    for chat in chats:
        messages = chat.messages
        roles = [message["role"] for message in messages]
        replies = [n for n, role in enumerate(roles) if role == "assistant" and "user" in roles[:n]]
        calls = [n for n in replies if "tool_calls" in messages[n]]
        if replies or roles[-1] == "user":
            yield Question(messages[: [*calls, *replies, len(messages)][0]], chat.tools)


def _asking(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _with_tools() -> Iterator[Question]:
    names = list(_FUNCTIONS)
    for turn, texts in enumerate(zip(*(requests for _, _, requests in _FUNCTIONS.values()), strict=True)):
        for place, text in enumerate(texts):
            first = place - (place + turn) % _OFFERED  # the right tool is not always in the same place
            yield Question(_asking(text), [_tool(names[(first + n) % len(names)]) for n in range(_OFFERED)])


def _tool(name: str) -> dict[str, Any]:
    description, argument, _ = _FUNCTIONS[name]
    properties = {argument: {"type": "string", "description": f"The {argument}."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
