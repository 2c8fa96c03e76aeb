"""`--ask`: the model asks for one more host or path, and a person allows it.

No process is ever widened. The one that faces the client runs no tool, and an approval starts a new worker that is
confined to the wider policy. Start at _asking.py. _judge.py decides what may be asked for, _prompts.py speaks to the
client, and _workers.py hands over from one worker to the next.
"""
