"""The HTTP API. A request for an answer goes through these modules, in this order:

app.py       checks who is asking, with guard.py, and finds the route
exchange.py  takes the request through the steps below
call.py      parses it
ticket.py    finds its conversation, and describes it for the queue
attempt.py   sends it to one backend, and relays the reply through its API's codec in wire/
ledger.py    records what happened
"""
