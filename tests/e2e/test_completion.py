"""Completion, in the real shells."""

import pytest

from tests.harness.lab import Lab

# Each prints what its shell offers for `hpk expose --ing`. zsh completes only on a terminal.
SCRIPTS = {
    "bash": """
        eval "$(hpk completion bash)"
        COMP_WORDS=(hpk expose --ing) COMP_CWORD=2
        $(complete -p hpk | awk '{print $(NF - 1)}') hpk; echo "${COMPREPLY[@]}"
    """,
    "zsh": """
        zmodload zsh/zpty; zpty shell zsh -fi
        zpty -w shell 'autoload compinit; compinit -uD; eval "$(hpk completion zsh)"; echo ready$((1 + 1))'
        zpty -r shell seen '*ready2*'
        zpty -wn shell $'hpk expose --ing\\t'
        zpty -r shell seen '*ress*'; echo $seen
    """,
    "fish": "hpk completion fish | source; complete --do-complete 'hpk expose --ing'",
}


@pytest.mark.parametrize("shell", SCRIPTS)
def test_a_flag_is_completed(lab: Lab, shell: str) -> None:
    assert "--ingress" in lab.out(shell, "-c", SCRIPTS[shell], timeout=60)
