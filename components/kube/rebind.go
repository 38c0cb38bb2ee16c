package kube

import "encoding/json"

// Rebound returns the bundle with the same keys for another instance, as a restored cluster is.
func (id *Identity) Rebound(instance string) ([]byte, error) {
	other := *id
	other.Instance = instance
	return json.Marshal(other)
}
