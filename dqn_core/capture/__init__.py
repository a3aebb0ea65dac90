"""Speed from below the algorithms. Nothing here changes what is computed, beyond rounding."""
