"""`petalgate bench transport`: what streaming costs when there is no model."""
