"""What every source of tiles needs of its encoders: the right tile, and the vectors that they gave before."""
