"""A small DC motor that positions a shaft. Its current settles in a microsecond, and its speed in milliseconds."""


def dynamics(t, x, u, p):
    _, speed, current = x  # rad, rad/s, A
    voltage, load_torque = u  # V, N·m
    return [
        speed,
        (p.K * current - p.friction * speed - load_torque) / p.J,
        (voltage - p.R * current - p.K * speed) / p.L,
    ]
