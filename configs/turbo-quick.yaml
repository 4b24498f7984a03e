# For a slow CPU: smaller drawings, and a shorter pre-training of the GAN. docs/papers.md uses it on flowers.
drawing: {size: 32}
judging: {size: 64}
gan: {steps: 500}
matching: {every: 16}
java_metrics: false
