"""The dialect of SGLang, which slime and AReaL speak."""
