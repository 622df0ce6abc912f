"""The flags of the commands that need no Trainer. This imports nothing heavy, so help is instant.

A flag has the name of its function's argument. One that is left out is not passed on, so that its default holds.
"""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import yaml

from stagelm import __version__
from stagelm.errors import did_you_mean
from stagelm.exporting import gguf_types
from stagelm.jobs.parts import parts_of

TRAINER_COMMANDS = {
    "fit": "train a model, or resume its run",
    "tune": "train the best model that can be found within --budget, with the flags of fit",
    "estimate": "predict the time, memory and disk of a fit, from a few real steps",
    "validate": "report a run's validation loss",
    "test": "report a run's loss, and exact match or calibration, on --data.test",
}
TRUST, ACCEPT, JSON = "--trust_remote_code", "--accept_changes", "--json"
_SCHEMA = "a JSON schema, under which every finished answer is then valid"
_OF_FIT = re.compile(r"-c$|--(\w+\.|(config|model|data|optimizer|run_dir|seed_everything|threads|ckpt_path)(=|$))")
_ANY_MODEL = "a run folder, a model folder or a hub name"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = re.search(r"unrecognized arguments: (--[\w-]+)|invalid choice: '([^']*)'", message)
        name, known = unknown and (unknown[1] or unknown[2]), _names(self)
        hint = "" if not name else " That is a flag of another command." if name in known else did_you_mean(name, known)
        self.exit(2, f"Error: {message}{hint and f'.{hint}'}\nSee: {self.prog} --help\n")


def _names(parser: ArgumentParser) -> list[str]:
    """Its flags and choices, and those of its commands."""
    names = []
    for action in parser._actions:
        names += [*action.option_strings, *map(str, action.choices or ())]
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            names += _names(command)
    return names


def evaluation_help(command: str) -> str:
    """The flags that matter once a run is trained. The help of `fit` has all the others."""
    job, data = TRAINER_COMMANDS[command], "--data.test" if command == "test" else "--data.valid"
    parser = _Parser(
        prog=f"stagelm {command}",
        description=f"{job[0].upper()}{job[1:]}. It writes nothing.",
        epilog="Every other flag of fit is taken too: see stagelm fit --help.",
    )
    flag = partial(parser.add_argument, metavar="N")
    parser.add_argument(
        "run", metavar="RUN", nargs="?", help="a run folder, whose config.yaml gives all other settings"
    )
    flag("--config", metavar="FILE", help="in place of RUN: the config or recipe that trained it, with its flags")
    flag(data, metavar="FILE", help="files, globs or folders (default: those of the run)")
    flag("--ckpt_path", metavar="FILE", help="a checkpoint to measure in place of RUN/model")
    flag("--model.base", metavar="PATH", help="where the base is now, if it has been moved apart from the run")
    _trust(parser)
    flag("--data.batch_size", help="examples at a time, over all devices")
    flag("--data.max_length", help="tokens in an example")
    flag("--threads", help="CPU threads")
    flag("--trainer.devices", help="how many devices to use")
    flag("--trainer.strategy", metavar="NAME", help="with several devices: ddp or fsdp")
    flag("--trainer.precision", metavar="NAME", help="32-true or bf16-mixed (default: that of the run)")
    return parser.format_help()


def parse(argv: list[str]) -> dict[str, Any]:
    """A hint names a setting as `fit` does, so every command takes `--data.NAME` for `--NAME`."""
    if argv[0] in TRAINER_COMMANDS:
        switches = {TRUST, ACCEPT, JSON} if argv[0] == "estimate" else {TRUST, ACCEPT}
        return {"config": list(parts_of([word for word in argv[1:] if word not in switches], argv[0]))}
    words, of_fit = list(argv), list[str]()
    if argv[0] == "inspect" and any(re.fullmatch("(-c|--config)(=.*)?", word, re.DOTALL) for word in argv):
        words, rest = [], iter(argv)
        for word in rest:
            if _OF_FIT.match(word):
                of_fit += [word] if "=" in word else [word, *islice(rest, 1)]
            else:
                words.append(word)
    arguments = vars(build_parser().parse_args([re.sub(r"^--data\.", "--", word) for word in words]))
    return arguments | {"config": list(parts_of(of_fit, "inspect"))} if of_fit else arguments


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="stagelm",
        description="Train small language models on your own data.",
        epilog="To see it work: stagelm fit --config demo",
    )
    parser.add_argument("--version", action="version", version=f"stagelm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, job in TRAINER_COMMANDS.items():
        commands.add_parser(name, help=job)
    for name, job, add_flags in (
        ("inspect", "show what would be learned from a file", _inspect),
        ("audit", "find what is probably wrong with a file, or write a corrected copy", _audit),
        ("tokenizer", "train a tokenizer", _tokenizer),
        ("generate", "answer a prompt, or a file of prompts", _generate),
        ("chat", "talk to a model", _chat),
        ("evaluate", "score models side by side, with intervals and a report", _evaluate),
        ("decide", "answer questions with a decision model", _decide),
        ("shrink", "find the smallest model that scores nearly as well as a run", _shrink),
        ("export", "write a model for use elsewhere", _export),
        ("draft-config", "derive the config of an EAGLE-3 draft from its target", _draft_config),
    ):
        text = f"{job[0].upper()}{job[1:]}."
        add_flags(commands.add_parser(name, help=job, description=text, allow_abbrev=False, argument_default=SUPPRESS))
    return parser


def _flag(parser: Any, name: str, kind: Any, text: str, **options: Any) -> None:
    parser.add_argument(name, type=kind, help=text, **options)


def _reading(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser.add_argument_group("reading"))
    flag("--prompt_key", str, "the key or column of the prompt, if it is not a usual one")
    flag("--answer_key", str, "the same for the answer")
    flag("--text_key", str, "the same for plain text")
    flag("--prompt_template", str, r"builds the prompt from any columns, as in '{context}\n\n{question}'")
    flag("--answer_template", str, "the same for the answer. A field may be {a.b[0]}, {a:json} or {a:options}")
    flag("--ignore_keys", str, "columns that the model is not to see, as in '[notes, source]'")
    flag("--encoding", str, "for a file that is not UTF-8 and has no byte-order mark")


def _preferences(parser: ArgumentParser) -> None:
    text = "read the rows as the recipe dpo does (default: if they have a rejected answer)"
    parser.add_argument("--preferences", action=BooleanOptionalAction, help=text)
    for side in ("chosen", "rejected"):
        _flag(parser, f"--{side}_key", str, f"the key or column of the {side} answer, if it is not a usual one")
    _flag(parser, "--label_key", str, "the key or column of a table's label, or of the verdict on an answer")
    _flag(parser, "--candidates", _mapping, "two answers' columns, each with the label that says it is the better")


def _inspect(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    parser.add_argument("file", nargs="*", metavar="FILE", help="files, globs or folders, in place of --data.train")
    flag("--config", str, "the recipe or config of your fit, whose flags it then takes too")
    flag("--tokenizer", str, "in place of --config: a folder, run or hub name; or bpe or hybrid, to train one on FILE")
    flag("--max_length", int, "tokens in an example; with --tokenizer, the default is 131,072")
    flag("--valid", str, "a validation file, to check for overlap with FILE")
    flag("--examples", int, "how many examples to show (default: 3)")
    flag("--batch_size", int, "for the estimate of what common prefixes save (default: 64)")
    flag("--loss_on", str, "which tokens bear loss (default: assistant)", choices=["assistant", "last", "all"])
    flag("--min_reward", float, "of saved rollouts, only those with at least this reward")
    flag("--reward_key", str, "picks the number out of a reward that is a dict")
    flag("--chat_template", str, "a Jinja file, or plain or chatml, in place of the tokenizer's")
    flag("--chat_template_kwargs", _mapping, "arguments of the template, as in '{enable_thinking: false}'")
    _preferences(parser)
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="print every example as JSON, and the report to stderr"
    )
    _trust(parser)
    _reading(parser)


def _audit(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    parser.add_argument("file", nargs="+", metavar="FILE", help="files, globs or folders of training rows")
    flag("--test", str, "test or validation files, to check for rows of FILE", nargs="+", metavar="FILE")
    flag("--output", str, "a folder for findings.jsonl and report.html, or for the corrected copies", metavar="DIR")
    flag("--apply", str, "findings that you accept: write a corrected copy of each file", metavar="FINDINGS")
    flag("--base", str, "the encoder that compares texts (default: that of the recipe classifier)")
    flag("--device", str, "such as cpu or cuda:1 (default: CUDA if there is one)")
    flag("--threads", int, "CPU threads")
    flag("--multi_label", _yaml, "a table's row may have any number of labels", nargs="?", const=True, metavar="true")
    flag("--label_columns", _yaml, "a table's columns that each stand for a label, as in '[urgent, spam]'")
    flag("--options", _yaml, "a table's labels, where the file leaves open which there are")
    _preferences(parser)
    _trust(parser)
    _reading(parser)


def _tokenizer(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    flag("--input", str, "text or data files, globs, or folders of *.txt", required=True, nargs="+")
    flag("--output", str, "a new folder", required=True)
    flag("--kind", str, "byte-level BPE, or bytes and frequent characters (default: bpe)", choices=["bpe", "hybrid"])
    flag("--vocab_size", int, "the most tokens, special ones included (default: 50,000)")
    flag("--min_frequency", int, "how often a pair or character must occur to get a token (default: 2)")
    flag("--max_token_length", int, "bpe: the longest token, in bytes (default: 100)")
    flag("--normalization", str, "bpe: the Unicode form (default: none)", choices=["nfkc", "nfc", "none"])
    parser.add_argument("--whitespace_only", action="store_true", help="bpe: split on whitespace alone")
    parser.add_argument("--add_prefix_space", action="store_true", help="bpe: put a space before each text")
    flag("--max_lines", int, "stop once this many lines are used (default: 5,000,000)")
    flag("--max_chars", int, "use this many characters of a line; in a row of data, of each text (default: 800)")
    flag("--stride", int, "use every n-th line (default: 1)")
    _reading(parser)


def _model(parser: ArgumentParser, name: str = "run", text: str = "a run folder, or a model folder") -> None:
    parser.add_argument(name, metavar=name.upper(), help=text)
    _flag(parser, "--base", str, "for an adapter: where its base is now, if the two have been moved apart")
    _trust(parser)


def _trust(parser: ArgumentParser) -> None:
    parser.add_argument(TRUST, action="store_true", help="run the code that comes with the model or the run")
    parser.add_argument(ACCEPT, action="store_true", help="open a result although you have edited its files")


def _devices(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    flag("--device", str, "such as cpu or cuda:1, or auto to spread the model (default: CUDA if there is one)")
    flag("--device_map", _yaml, "auto, balanced, balanced_low_0, sequential, or as in '{model: 0, lm_head: 1}'")
    flag("--max_memory", _yaml, "of the weights on each device, as in '{0: 20GiB, cpu: 60GiB}'")


def _yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ArgumentTypeError("it should be as in '{name: value}'") from error


def _mapping(text: str) -> Any:
    if not isinstance(value := _yaml(text), dict | None):
        raise ArgumentTypeError("it should be as in '{name: value}'")
    return value


def _dtype(parser: ArgumentParser) -> None:
    text = "of the weights; int8 is the fastest on a CPU. auto is float32 there, and elsewhere as they are stored"
    _flag(
        parser,
        "--dtype",
        str,
        f"{text} (default: auto)",
        choices=["auto", "float32", "bfloat16", "float16", "int8", "nf4"],
    )


def _decoding(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    _model(parser, "run", _ANY_MODEL)
    flag("--draft", str, "the run of an EAGLE-3 draft for this model: the same answers, sooner")
    flag("--draft_steps", int, "tokens that the draft guesses at a time (default: 2 on a CPU, else 3)")
    flag("--json_schema", str, _SCHEMA, metavar="FILE")
    flag("--system", str, "a system prompt, for prompts that have none (default: the one that it was trained with)")
    flag("--stop", str, "end an answer before this text; repeat it for several", action="append", metavar="TEXT")
    flag("--max_new_tokens", int, "the longest answer (default: 1,024, or what the context leaves)")
    flag("--temperature", float, "0 is greedy (default: 0, or 1 with --top_k or --top_p)")
    flag("--top_k", int, "sample among this many of the likeliest tokens")
    flag("--top_p", float, "sample among the likeliest tokens that together have this probability")
    flag("--seed", int, "makes sampling repeatable")
    _devices(parser)
    _dtype(parser)
    flag("--threads", int, "CPU threads")
    parser.add_argument(
        "--raw",
        action=BooleanOptionalAction,
        help="continue the prompt as plain text (default: if the last stage was trained on plain text alone)",
    )


def _server(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for a served model, named openai:NAME, whose key is in OPENAI_API_KEY")
    _flag(group, "--base_url", str, "its server, such as http://localhost:11434/v1", metavar="URL")
    _flag(group, "--timeout", float, "seconds to wait for one answer (default: 600)")
    group.add_argument("--reuse", action=BooleanOptionalAction, help="take the answers that it gave before (default)")


def _generate(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="print the answer to this")
    source.add_argument("--input", help="print each row of this file as JSONL, with `response` added")
    together = "prompts answered together (default: 64, up to 1,024 for a small model, and 8 for a served one)"
    _flag(parser, "--batch_size", int, together)
    _flag(parser, "--labels", str, "answer with one of these, as `label`", nargs="+", metavar="LABEL")
    _decoding(parser)
    _server(parser)
    _reading(parser)


def _chat(parser: ArgumentParser) -> None:
    _decoding(parser)
    parser.add_argument(
        "--history",
        action=BooleanOptionalAction,
        help="show the model the earlier turns (default: if it was trained on conversations of several turns)",
    )


def _evaluate(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help=f"{_ANY_MODEL}; the others are compared with the first"
    )
    flag("--input", str, "files, globs or folders of rows with answers", required=True, nargs="+", metavar="FILE")
    metrics = "loss, exact_match, chrf, final_number, json, field_f1, accuracy, macro_f1 or module:function"
    flag("--metrics", str, f"{metrics} (default: those that suit the answers)", nargs="+", metavar="METRIC")
    flag("--output", str, "a folder for scores.json, rows.jsonl and report.html", metavar="DIR")
    flag("--json_schema", str, _SCHEMA, metavar="FILE")
    flag("--system", str, "a system prompt, for prompts that have none (default: the one that it was trained with)")
    flag("--stop", str, "end an answer before this text; repeat it for several", action="append", metavar="TEXT")
    flag("--max_new_tokens", int, "the longest answer (default: twice the longest expected one, and at least 256)")
    flag(
        "--max_length",
        int,
        "for the loss: the most tokens in an example, if the model takes that many (default: 4,096)",
    )
    flag("--batch_size", int, "rows answered together (default: as in generate and decide)")
    _devices(parser)
    _dtype(parser)
    flag("--threads", int, "CPU threads")
    _preferences(parser)
    _flag(parser, "--base", str, "for adapters: where their base is now, if it has been moved apart")
    _server(parser)
    _trust(parser)
    _reading(parser)


def _decide(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    _model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", help="print each row of this file as JSONL, with `answers` added")
    source.add_argument("--text", help="the same for this one text, if the model was trained on a table")
    flag("--min_confidence", float, "abstain where the likeliest option has a lower probability than this")
    flag("--max_error", float, "abstain so that at most this share of the answers is wrong, such as 0.05")
    flag("--calibration", str, "labelled rows to go by, in place of the run's held-out ones", nargs="+", metavar="FILE")
    flag("--batch_size", int, "records answered together (default: 32)")
    flag("--text_key", str, "a table's key or column of the text, if it differs from that in training")
    flag("--encoding", str, "for a file that is not UTF-8 and has no byte-order mark")
    _devices(parser)
    flag("--threads", int, "CPU threads")
    keeping = "keep the keys and values of a state or question that recurs"
    parser.add_argument("--prefix_cache", action=BooleanOptionalAction, help=keeping)


def _shrink(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    _model(parser, text="the run of a classifier or a language model")
    flag("--output", str, "a new folder, which becomes a run", required=True, metavar="DIR")
    flag("--max_drop", float, "how much lower the task's score may be (default: 0.01, which is one point)")
    flag("--budget", str, "the time that it may take, such as 90s or 1h30m (default: 20m)", metavar="TIME")
    flag("--unlabelled", str, "more texts or prompts, for the run to teach on", nargs="+", metavar="FILE")
    flag("--valid", str, "labelled rows to choose on, in place of the run's held-out ones", nargs="+", metavar="FILE")
    flag("--threads", int, "CPU threads")


def _export(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    _model(parser)
    formats = "hf: a Transformers or PEFT folder; merged: with the adapter folded in; gguf: a file for llama.cpp"
    formats += "; ollama: a folder with that file and a Modelfile; onnx: a classifier that runs without PyTorch"
    flag("--format", str, f"{formats} (default: hf)", choices=["hf", "merged", "gguf", "ollama", "onnx"])
    flag("--output", str, "a new folder, or for gguf a new file", required=True)
    flag("--ckpt_path", str, "a checkpoint to export instead of the result: a path, or a name such as last")
    types = "for merged: float32 (default), bfloat16 or float16. For onnx: float32 (default) or int8. For gguf and "
    types += "ollama: q8_0, f16, f32 (default: the first that keeps the score) or bf16; "
    types += f"and with llama-quantize on the PATH, {', '.join(gguf_types.BY_LLAMA_QUANTIZE)}"
    choices = ["float32", "fp32", "bfloat16", "float16", "int8", *gguf_types.ALL]
    flag("--dtype", str.lower, types, choices=choices, metavar="TYPE")
    flag("--verdict_rows", int, "on how many held-out rows to score an export that rounds; 0 for none", metavar="N")
    inexact = "for gguf and ollama: write it although llama.cpp would give some texts other tokens"
    parser.add_argument("--inexact", action="store_true", help=inexact)


def _draft_config(parser: ArgumentParser) -> None:
    flag = partial(_flag, parser)
    _model(parser, "target", _ANY_MODEL)
    flag("--revision", str, "a branch, tag or commit on the hub")
    flag("--template", str, "a JSON file, whose keys are kept where the target does not decide")
    flag("--output", str, "a new file", required=True)
