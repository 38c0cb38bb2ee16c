package api

import "time"

// The annotations by which the daemon gives a Cluster an instance that exists already.
const (
	// RestoredAnnotation names the instance that a restore has made. It counts only beside that restore's record.
	RestoredAnnotation = Group + "/restored-instance"
	// RecoveredAnnotation names the orphan that a new Cluster takes over.
	RecoveredAnnotation = Group + "/recovered-instance"
)

// Orphan is the data of a cluster whose object went without a teardown, as when its finalizer was removed.
//
// +kubebuilder:object:generate=false
type Orphan struct {
	Instance  string `json:"instance"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Owner is empty for the operator's cluster.
	Owner   string `json:"owner,omitempty"`
	Version string `json:"version"`
	// LostAt is when the object was found to be gone, and KeptUntil when the data will be removed.
	LostAt    time.Time `json:"lostAt"`
	KeptUntil time.Time `json:"keptUntil"`
}

// OrphanList is the orphans, oldest first.
//
// +kubebuilder:object:generate=false
type OrphanList struct {
	Items []Orphan `json:"items"`
}
