"""Builds the shells' completion scripts from the options' declarations."""

from string import Template

from bonsai_run.cli.commands import MAIN, Command
from bonsai_run.cli.subcommands import COMMANDS

# Each script offers flags after a dash, and commands as the first word. The shell offers files.
_BASH = """\
_bonsai_run() {
    local word=$${COMP_WORDS[COMP_CWORD]} flags
    case $${COMP_WORDS[1]} in
$cases
        *) flags='$main' ;;
    esac
    if [[ $$word == -* ]]; then
        COMPREPLY=($$(compgen -W "$$flags" -- "$$word"))
    elif ((COMP_CWORD == 1)); then
        COMPREPLY=($$(compgen -W '$commands' -- "$$word"))
    fi
}
complete -o default -F _bonsai_run bonsai-run
"""
_ZSH = """\
#compdef bonsai-run
_bonsai_run() {
    local flags
    case $$words[2] in
$cases
        *) flags='$main' ;;
    esac
    if [[ $$PREFIX == -* ]]; then
        compadd -- $${=flags}
    elif ((CURRENT == 2)); then
        compadd -- $commands
    else
        _files
    fi
}
compdef _bonsai_run bonsai-run
"""
_POWERSHELL = """\
Register-ArgumentCompleter -Native -CommandName bonsai-run -ScriptBlock {
    param($$word, $$ast, $$cursor)
    $$words = $$ast.CommandElements
    $$flags = switch ("$$($$words[1])") {
$cases
        default { '$main' }
    }
    $$isFirst = $$words.Count -le $$(if ($$word) { 2 } else { 1 })
    $$offers = if ($$word -like '-*') { $$flags } elseif ($$isFirst) { '$commands' }
    -split "$$offers" | Where-Object { $$_.StartsWith($$word) }
}
"""
_SCRIPT_AND_CASE = {
    "bash": (_BASH, "        $name) flags='$flags' ;;"),
    "zsh": (_ZSH, "        $name) flags='$flags' ;;"),
    "powershell": (_POWERSHELL, "        '$name' { '$flags' }"),
}


def _flags_of(command: Command) -> str:
    shown = (option for option in command.options.values() if option.help)
    return " ".join(flag for each in shown for flag in f"{each.flags} {each.file_flags}".split())


def completion_script(shell: str) -> str:
    script, case = map(Template, _SCRIPT_AND_CASE[shell])
    cases = (case.substitute(name=name, flags=_flags_of(each)) for name, each in COMMANDS.items())
    return script.substitute(
        cases="\n".join(cases), main=_flags_of(MAIN), commands=" ".join(COMMANDS)
    )
