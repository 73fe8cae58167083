"""The front ends, a folder for each wire format. Each only translates, and knows nothing behind the `Engine`.

To add one, translate its body to a `Request` (sampling_fields.py gives the body every sampling option), pass that to
`Engine.generate`, and write the `Event`s in its own form. api/openai is the example to follow. Then list its routes in
`HTTP_FRONT_ENDS` in server.py.
"""
