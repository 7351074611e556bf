"""The panel's HTTP routes and websocket events."""
