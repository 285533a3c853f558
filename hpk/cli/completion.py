"""`hpk completion`."""

import click
from click.shell_completion import get_completion_class

from hpk.cli.ui import say


@click.command("completion")
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish"), case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that lets a shell complete hpk's commands.

    \b
    In ~/.bashrc:                   eval "$(hpk completion bash)"
    In ~/.zshrc, after compinit:    eval "$(hpk completion zsh)"
    In ~/.config/fish/config.fish:  hpk completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion
    say(completion(context.find_root().command, {}, "hpk", "_HPK_COMPLETE").source())
