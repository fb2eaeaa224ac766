"""Back ends: each compiles and executes scan graphs on one kind of device."""
