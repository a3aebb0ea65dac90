"""Control problems: `plants/` builds simulators from models, and `trials/` tests controllers on them."""
