from freetoken.cli import app

app(prog_name="freetoken")
