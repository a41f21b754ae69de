"""One slide in the browser: its pictures, what lies over them, and its tiles' look-alikes."""
