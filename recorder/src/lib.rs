//! Records a program with Intel Processor Trace, or in software where there is none.
