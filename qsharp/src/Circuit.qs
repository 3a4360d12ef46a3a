// The circuit in Q#. Qubit q is bit q of an amplitude's index. Q#'s library is big-endian, so registers are reversed for it.
import Std.Arrays.Reversed;
import Std.Diagnostics.DumpMachine;
import Std.Math.BitSizeI;
import Std.StatePreparation.PreparePureStateD;

operation Prepare(amplitudes : Double[], qubits : Qubit[]) : Unit {
    PreparePureStateD(amplitudes, Reversed(qubits));
}

operation Rotate(angles : Double[], qubits : Qubit[]) : Unit is Adj {
    for q in 0..Length(angles) - 1 {
        Ry(angles[q], qubits[q]);
    }
}

operation Entangle(qubits : Qubit[]) : Unit is Adj {
    for q in 0..Length(qubits) - 2 {
        CNOT(qubits[q], qubits[q + 1]);
    }
}

operation Forward(angles : Double[], entangled : Bool, qubits : Qubit[]) : Unit is Adj {
    Rotate(angles, qubits);
    if entangled {
        Entangle(qubits);
    }
}

operation Gates(angles : Double[], entangled : Bool, inverse : Bool, qubits : Qubit[]) : Unit {
    if inverse {
        Adjoint Forward(angles, entangled, qubits);
    } else {
        Forward(angles, entangled, qubits);
    }
}

/// The exact readout, which only a simulator has. DumpRegister would refuse some states with tiny amplitudes.
operation Evolve(amplitudes : Double[], angles : Double[], entangled : Bool, inverse : Bool) : Unit {
    use register = Qubit[BitSizeI(Length(amplitudes) - 1)];
    let qubits = Reversed(register);
    Prepare(amplitudes, qubits);
    Gates(angles, entangled, inverse, qubits);
    DumpMachine();
    ResetAll(qubits);
}

/// One shot.
operation Shot(amplitudes : Double[], angles : Double[], entangled : Bool, inverse : Bool) : Result[] {
    use qubits = Qubit[BitSizeI(Length(amplitudes) - 1)];
    Prepare(amplitudes, qubits);
    Gates(angles, entangled, inverse, qubits);
    MResetEachZ(qubits)
}

/// For QIR, which is to hold the gates and not one block's values.
operation FromZeros(count : Int, angles : Double[], entangled : Bool, inverse : Bool) : Result[] {
    use qubits = Qubit[count];
    Gates(angles, entangled, inverse, qubits);
    MResetEachZ(qubits)
}
