pub struct Starter;
