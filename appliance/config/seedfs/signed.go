package seedfs

// The files that make a seed signed, and the namespace of the signature.
const (
	// Sums is the output of sha256sum for the seed's other files, and for whatever they include.
	Sums = "SHA256SUMS"
	// Signature is what `ssh-keygen -Y sign` makes of Sums.
	Signature = Sums + ".sig"
	Namespace = "berth-seed"
)
