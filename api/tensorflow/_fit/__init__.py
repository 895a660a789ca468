"""KungFu's part in `model.fit`: its callbacks, and the data of an elastic job."""
