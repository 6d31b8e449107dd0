mod moments;
mod runs;
