"""Side-by-side measurements. From the checkout: python -m benchmarks --help"""
