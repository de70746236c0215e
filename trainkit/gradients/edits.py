"""Turns a fix into the change that the user has to make: an edit of their source, a flag or a configuration key."""

import ast
import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from trainkit.gradients.diagnosis.evidence import Evidence
from trainkit.gradients.records import Changes, Region, Setup
from trainkit.inject.edits import parses, replaced

_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
_GATHER = """\
+ class GatherWithGrad(torch.autograd.Function):
+     @staticmethod
+     def forward(ctx, share):
+         parts = [torch.empty_like(share) for _ in range(torch.distributed.get_world_size())]
+         torch.distributed.all_gather(parts, share.contiguous())
+         return torch.stack(parts)
+
+     @staticmethod
+     def backward(ctx, gradient):
+         gradient = gradient.contiguous().clone()
+         torch.distributed.all_reduce(gradient)
+         return gradient[torch.distributed.get_rank()]
# In place of all_gather(parts, x): parts = list(GatherWithGrad.apply(x))
# In place of all_reduce(x): x = GatherWithGrad.apply(x).sum(0)"""
_JOIN = "+ with model.join():\n+     for batch in loader:  # the loop over one epoch, as it is"
_SAMPLER = """\
+ sampler = torch.utils.data.DistributedSampler(dataset)
+ loader = DataLoader(dataset, ..., sampler=sampler)  # without shuffle=True
+ sampler.set_epoch(epoch)  # before each epoch"""
_SETTINGS_OBJECT = re.compile(
    r"(?i)\b(?:args|opts?|cfg|config|conf|hparams|params|flags)\b((?:\.\w+|\[['\"]\w+['\"]\])+)"
)
_CHECKPOINT_FLAG = re.compile(r"(?i)(grad\w*|activations?|use)[-_]?(checkpoint|ckpt)")


@dataclass
class Edit:
    """`sources` is empty unless every part of the change is an edit of the user's own code."""

    sources: dict[str, str] = field(default_factory=dict)
    instructions: list[str] = field(default_factory=list)  # sentences that name a flag or a setting
    snippets: list[str] = field(default_factory=list)  # code that the user has to put in the right place


def sources_of(evidence: Evidence) -> dict[str, str]:
    return {name: text for trial in evidence.trials for log in trial.logs for name, text in log.sources.items()}


def edit_for(changes: Changes, evidence: Evidence) -> Edit:
    if (setup := evidence.trial.setup) is None:
        return Edit()
    for applies, snippet in ((changes.split_loader, _SAMPLER), (changes.exact_gathers, _GATHER), (changes.join, _JOIN)):
        if applies:
            return Edit(snippets=[snippet])
    editor = _Editor(setup, sources_of(evidence))
    if changes.checkpointing != "as-written":
        regions = [region for trial in evidence.trials for region in trial.regions()]
        editor.change_checkpoints(regions, keeps_them=changes.checkpointing == "non-reentrant")
    if changes.ddp:
        editor.change_ddp(dict(changes.ddp))
    return editor.result()


class _Editor:
    def __init__(self, setup: Setup, sources: dict[str, str]) -> None:
        self._setup, self._before, self._after, self._edit = setup, sources, dict(sources), Edit()
        self._imports: dict[str, str] = {}  # by file

    def result(self) -> Edit:
        edit = self._edit
        for file, line in self._imports.items():
            body = ast.parse(self._after[file]).body
            last = max((node.end_lineno or 0 for node in takewhile(_is_header, body)), default=0)
            lines = self._after[file].split("\n")
            self._after[file] = "\n".join([*lines[:last], line, *lines[last:]])
        edited = {name: text for name, text in self._after.items() if text != self._before[name]}
        if edited and not (edit.instructions or edit.snippets) and all(map(parses, edited.values())):
            return Edit(edited)
        for name, text in edited.items():
            changed = difflib.ndiff(self._before[name].split("\n"), text.split("\n"))
            edit.snippets += [line for line in changed if line[0] in "+-"]
        return Edit({}, list(dict.fromkeys(edit.instructions)), list(dict.fromkeys(edit.snippets)))

    def change_checkpoints(self, regions: list[Region], keeps_them: bool) -> None:
        flags = [word for word in self._setup.arguments if _CHECKPOINT_FLAG.search(word) and "kwargs" not in word]
        if flags and not keeps_them:
            return self._edit.instructions.append(f"Remove `{flags[0]}` from the command.")
        kinds = ("reentrant",) if keeps_them else ("reentrant", "non-reentrant")
        places = dict.fromkeys((region.caller, region.site) for region in regions if region.kind in kinds)
        for caller, site in sorted(places, key=lambda place: -(place[1].line if place[1] else 0)):
            if caller.startswith(("transformers.", "peft.")):
                self._change_transformers(keeps_them)
            elif caller.endswith(".checkpoint_wrapper") and keeps_them:
                self._edit.snippets.append("+ checkpoint_wrapper(module, checkpoint_impl=CheckpointImpl.NO_REENTRANT)")
            elif caller or not site or not self._change_call(site.file, site.line, keeps_them):
                where = f"`{caller}`" if caller or not site else f"{site.file}, line {site.line}"
                self._edit.instructions.append(f"The checkpoint is in {where}. Change the setting that it reads.")

    def _change_call(self, file: str, line: int, keeps_it: bool) -> bool:
        def calls_here() -> list[ast.Call]:
            calls = (call for call in self._calls(file) if call.lineno <= line <= (call.end_lineno or 0))
            return list(filter(_is_checkpoint, calls))

        count = len(calls_here())
        for index in reversed(range(count)):
            call = calls_here()[index]  # each edit moves the others
            if not (self._set(file, call, "use_reentrant", "False") if keeps_it else self._unwrap(file, call)):
                return False
        return count > 0

    def _unwrap(self, file: str, call: ast.Call) -> bool:
        """`checkpoint(f, x)` becomes `f(x)`."""
        if "sequential" in _name(call) or not call.args or isinstance(call.args[0], ast.Starred):
            return False
        text, nodes = self._after[file], (*call.args, *(k for k in call.keywords if k.arg not in _CHECKPOINT_OPTIONS))
        function, *rest = (str(ast.get_source_segment(text, node)) for node in nodes)
        if not isinstance(call.args[0], ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            function = f"({function})"
        self._after[file] = replaced(text, [(call, f"{function}({', '.join(rest)})")])
        return True

    def _change_transformers(self, keeps_them: bool) -> None:
        written = " ".join([*self._setup.configured_by, *self._setup.arguments])
        # transformers 5.27 renames these, and ignores the old names beside the new.
        flag = "activation_checkpointing" if "activation_checkpointing" in written else "gradient_checkpointing"
        option = (f"{flag}_kwargs", '{"use_reentrant": False}') if keeps_them else (flag, "False")
        if self._setup.wrapper == "trainer" and flag in written:
            self._set_for_trainer(*option)
        elif not keeps_them:
            self._edit.snippets.append("+ model.gradient_checkpointing_disable()")
        elif not self._set_in("gradient_checkpointing_enable|prepare_model_for_kbit_training", dict([option])):
            self._edit.snippets.append(f"+ model.gradient_checkpointing_enable({'='.join(option)})")

    def change_ddp(self, flags: dict[str, bool]) -> None:
        setup = self._setup
        # Frameworks have the older name, and so does a call that already uses it.
        is_direct = (setup.wrapper == "user" or setup.is_wrapped_by_check) and "broadcast_buffers" not in setup.keywords
        buffers = setup.buffer_keyword if is_direct else "broadcast_buffers"
        settings = {buffers if name == "sync_buffers" else name: str(is_on) for name, is_on in flags.items()}
        if setup.wrapper == "trainer":
            for name, value in settings.items():
                self._set_for_trainer(f"ddp_{name}", value)
        elif setup.wrapper == "accelerate":
            self._set_through("accelerate", "DistributedDataParallelKwargs", settings, "Accelerator", "kwargs_handlers")
        elif setup.wrapper == "lightning":
            part = "fabric" if any("Fabric" in each for each in setup.configured_by) else "pytorch"
            package = f"lightning.{part}" if setup.package == "lightning" else setup.package
            self._set_through(f"{package}.strategies", "DDPStrategy", settings, "Trainer|Fabric", "strategy")
        elif setup.wrapper == "library":
            self._edit.instructions.append(
                f"The package `{setup.package}` creates the DDP wrapper. Set its option for {_listed(settings, '`')} "
                "in your configuration."
            )
        elif setup.wrapper != "user" or not self._set_in(_name_of_wrapper(setup.configured_by), settings):
            self._edit.snippets.append(self._for_trainkits_wrapper(settings))

    def _for_trainkits_wrapper(self, settings: dict[str, str]) -> str:
        setup, real = self._setup, f"DistributedDataParallel(model, ..., {_listed(settings)})"
        if not setup.is_wrapped_by_check:
            return f"+ {real}"
        keywords = _listed({name: str(value) for name, value in setup.keywords.items()} | settings)
        own = f"tk.check(..., ddp=dict({keywords}))" if setup.wrapper == "call" else f"DDP = dict({keywords})"
        return f"+ {own}\n# check reads this{' above the loop' * (setup.wrapper == 'script')}. In your real job: {real}"

    def _set_for_trainer(self, name: str, value: str) -> None:
        if name not in self._setup.trainer_options:
            self._edit.instructions.append(f"This release of transformers has no `{name}`. A later one does.")
        elif not self._set_in(r"TrainingArguments|(SFT|DPO|GRPO|Reward)Config", {name: value}):
            written = f"'{value.replace('False', 'false')}'" if value.startswith("{") else value
            self._edit.instructions.append(
                f"Add `--{name} {written}` to the command, or set it in `TrainingArguments`."
            )

    def _set_through(self, module: str, kind: str, settings: dict[str, str], owner: str, keyword: str) -> None:
        """For a framework whose `owner` takes DDP's keywords in an object of its own."""
        if self._set_in(kind, settings):
            return
        value, needed = f"{kind}({_listed(settings)})", f"from {module} import {kind}"
        value = value if keyword == "strategy" else f"[{value}]"
        if files := self._set_in(owner, {keyword: value}):
            self._imports |= {file: needed for file in files if self._after[file] != self._before[file]}
        elif keyword == "strategy" and list(settings) == ["find_unused_parameters"]:
            name = f"ddp_find_unused_parameters_{settings['find_unused_parameters'].lower()}"
            self._edit.instructions.append(f"In your configuration, set the key `trainer.strategy` to `{name}`.")
        else:
            self._edit.snippets += [f"+ {needed}", f"+ {owner.partition('|')[0]}(..., {keyword}={value})"]

    def _set_in(self, pattern: str, keywords: dict[str, str]) -> list[str]:
        """Sets keywords in each of the user's calls whose name ends in `pattern`, and returns their files."""
        files = []
        for file in self._after:
            for index in range(len(self._named(file, pattern))):
                if all(self._set(file, self._named(file, pattern)[index], *pair) for pair in keywords.items()):
                    files.append(file)
        return files

    def _set(self, file: str, call: ast.Call, name: str, value: str) -> bool:
        """The rest of the call stays as the user wrote it. A value that comes from a flag is changed at the flag."""
        text, old = self._after[file], next((keyword for keyword in call.keywords if keyword.arg == name), None)
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        last = max(arguments, key=lambda node: (node.end_lineno, node.end_col_offset), default=None)
        if old and (setting := _SETTINGS_OBJECT.search(ast.unparse(old.value))):
            self._edit.instructions.append(self._at_its_source(re.findall(r"\w+", setting[1]), name, value))
        elif old:
            self._after[file] = replaced(text, [(old, f"{name}={value}")])
        elif any(keyword.arg is None for keyword in call.keywords):  # **options may hold it too
            return False
        elif last:
            self._after[file] = replaced(text, [(last, f"{ast.get_source_segment(text, last)}, {name}={value}")])
        else:
            self._after[file] = replaced(text, [(call, f"{ast.get_source_segment(text, call.func)}({name}={value})")])
        return True

    def _at_its_source(self, path: list[str], name: str, value: str) -> str:
        spelled = path[-1].replace("_", "[-_]")
        given = re.search(
            rf"(?<!\S)(--{spelled})(?= --|$)|(?<!\S)(\S*\b{spelled})[= ]", " ".join(self._setup.arguments)
        )
        declared = re.search(rf"['\"](--{spelled})['\"]", "".join(self._before.values()))
        if given and given[1]:
            return f"Remove `{given[1]}` from the command."
        if flag := (given and given[2]) or (declared and declared[1]):
            return f"Use the flag `{flag}` to make `{name}={value}`."
        return f"In your configuration, change the key `{'.'.join(path)}` to make `{name}={value}`."

    def _named(self, file: str, pattern: str) -> list[ast.Call]:
        return [call for call in self._calls(file) if re.search(f"({pattern})$", _name(call))]

    def _calls(self, file: str) -> Iterator[ast.Call]:
        text = self._after.get(file, "")
        return (node for node in ast.walk(ast.parse(text if parses(text) else "")) if isinstance(node, ast.Call))


def _name_of_wrapper(statements: list[str]) -> str:
    """A pattern for the class that these statements call. A function such as `cleanup_ddp` is not among them."""
    names = re.findall(r"\b(\w*(?:DDP|DistributedDataParallel)|ddp)\(", " ".join(statements))
    return "|".join(f"^{name}" for name in [*names, "DDP", "DistributedDataParallel"])


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _is_checkpoint(call: ast.Call) -> bool:
    return bool(re.search("(?i)checkpoint|ckpt", _name(call))) or any(k.arg == "use_reentrant" for k in call.keywords)


def _is_header(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) or isinstance(getattr(node, "value", None), ast.Constant)


def _listed(keywords: dict[str, str], quote: str = "") -> str:
    return ", ".join(f"{quote}{name}={value}{quote}" for name, value in keywords.items())
