"""`maculink users`: accounts for the worklist, and tokens for programs."""

import json
import sys
from typing import Annotated, Literal

import typer

from maculink.cli.options import AsJson, ConfigFile, format_site_hint, get_operator_name, open_site
from maculink_models.errors import MaculinkError

app = typer.Typer(help="Manage who may log in, and API tokens.", no_args_is_help=True)
token_app = typer.Typer(help="Manage API tokens.", no_args_is_help=True)
app.add_typer(token_app, name="token")

Username = Annotated[str, typer.Argument(help="Case-insensitive.")]
TokenName = Annotated[str, typer.Argument(help="The name of its client, for the audit trail.")]
RoleName = Literal["clinician", "administrator"]


@app.command("add")
def add_user(
    username: Username,
    role: Annotated[RoleName, typer.Option(help="The user's role.")] = "clinician",
    config: ConfigFile = None,
) -> None:
    """Add a user. The password is asked for, or read from standard input."""
    from maculink.auth import accounts

    site = open_site(config)
    accounts.create_user(site, username, _read_password(), role, get_operator_name())
    site_hint = format_site_hint(site.config, config)
    print(f"Added {accounts.normalize_name(username)} as {role}{site_hint}")


@app.command("list")
def list_users(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List users."""
    from maculink.auth import accounts

    users = accounts.list_users(open_site(config))
    for user in users:
        line = {"username": user.username, "role": user.role, "disabled": user.disabled}
        state = "disabled" if user.disabled else ""
        print(
            json.dumps(line) if as_json else f"{user.username:<24} {user.role:<14} {state}".strip()
        )
    if not users and not as_json:
        print("No users yet. Add one: maculink users add NAME --role administrator")


@app.command("password")
def set_password(username: Username, config: ConfigFile = None) -> None:
    """Set a user's password. This ends their sessions, and clears a login lockout."""
    from maculink.auth import accounts

    accounts.set_password(open_site(config), username, _read_password(), get_operator_name())
    print(f"Set the password of {username}.")


@app.command("role")
def set_role(
    username: Username,
    role: Annotated[RoleName, typer.Argument(help="The user's role.")],
    config: ConfigFile = None,
) -> None:
    """Change a user's role."""
    from maculink.auth import accounts

    accounts.set_role(open_site(config), username, role, get_operator_name())
    print(f"The role of {username} is now {role}.")


@app.command("disable")
def disable_user(username: Username, config: ConfigFile = None) -> None:
    """Disable a user and their tokens immediately. The name is kept for the audit trail."""
    from maculink.auth import accounts

    accounts.set_disabled(open_site(config), username, True, get_operator_name())
    print(f"Disabled {username}.")


@app.command("enable")
def enable_user(username: Username, config: ConfigFile = None) -> None:
    """Enable a disabled user."""
    from maculink.auth import accounts

    accounts.set_disabled(open_site(config), username, False, get_operator_name())
    print(f"Enabled {username}.")


@token_app.command("add")
def add_token(
    name: TokenName,
    scope: Annotated[
        Literal["read", "decide", "send", "metrics"],
        typer.Option(help="Read the API; also decide; send by STOW-RS; or scrape /metrics."),
    ] = "read",
    user: Annotated[
        str | None, typer.Option(help="The user it acts for; `decide` needs one.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    from maculink.auth import accounts

    print(accounts.create_token(open_site(config), name, scope, user, get_operator_name()))


@token_app.command("list")
def list_tokens(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List tokens by name."""
    from maculink.auth import accounts

    tokens = accounts.list_tokens(open_site(config))
    for token in tokens:
        user = token.user.username if token.user else None
        line = {"name": token.name, "scope": token.scope, "user": user}
        print(
            json.dumps(line)
            if as_json
            else f"{token.name:<24} {token.scope:<8} {user or ''}".strip()
        )
    if not tokens and not as_json:
        print("No tokens yet.")


@token_app.command("revoke")
def revoke_token(name: TokenName, config: ConfigFile = None) -> None:
    """Revoke a token immediately."""
    from maculink.auth import accounts

    accounts.revoke_token(open_site(config), name, get_operator_name())
    print(f"Revoked {name}.")


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    try:
        return sys.stdin.buffer.readline(4096).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise MaculinkError("The password on standard input is not UTF-8 text.") from None
