"""The fast twins of the reference: vector code, written in Python, specialised on the records and built by LLVM."""
