"""Tests of RDMA on real verbs, with a software RoCE device in a qemu guest."""
