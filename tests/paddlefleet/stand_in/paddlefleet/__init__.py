"""A stand-in for PaddleFleet, which only Paddle's own index serves. It has that library's names, arguments,
attributes and results, in plain Paddle ops that run on gloo, and shares no code with it or with paddle_fp4.
"""
