package api

import "time"

// ReasonVolumesAtRisk is the reason in the refusal of a restore that would destroy volumes. Its details have one
// cause, whose message names them. With the parameter deleteVolumes=true the restore goes ahead.
const ReasonVolumesAtRisk = "VolumesAtRisk"

// NodeTokenRequest asks for a way to add a machine to a cluster.
//
// +kubebuilder:object:generate=false
type NodeTokenRequest struct {
	// Name is the node's. Empty lets Berth choose.
	Name string `json:"name,omitempty"`
	// TTLSeconds is how long the token can be used, up to a day. Zero means an hour.
	TTLSeconds int64 `json:"ttlSeconds,omitempty"`
}

// NodeToken lets one machine join. Berth returns it once and keeps only its hash.
//
// +kubebuilder:object:generate=false
type NodeToken struct {
	Node      string    `json:"node"`
	Token     string    `json:"token"`
	ExpiresAt time.Time `json:"expiresAt"`
}

// Image is an archive of container images that a cluster's nodes import.
//
// +kubebuilder:object:generate=false
type Image struct {
	SHA256   string    `json:"sha256"`
	Names    []string  `json:"names"`
	Size     int64     `json:"size"`
	LoadedAt time.Time `json:"loadedAt"`
	// Architectures are those that every image in it can run on, spelled as in GOARCH. It is empty if that is not known.
	Architectures []string `json:"architectures,omitempty"`
}

// ImageList is a cluster's archives, oldest first.
//
// +kubebuilder:object:generate=false
type ImageList struct {
	Items []Image `json:"items"`
}
