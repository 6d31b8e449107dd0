//! Every layout that two sides of Outrigger both read.
#![no_std]
