package config

import "path"

// Volumes are the disks of the StorageClass `berth`.
type Volumes struct {
	// Dir is the absolute path of a directory that exists. Unset, that is `volumes` in the state directory. A change needs a restart,
	// and moves no volume. The appliances of a group may share it.
	Dir string `json:"dir,omitempty"`
	// Limit bounds the sizes of one cluster's volumes together. `0` allows none.
	Limit Bytes `json:"limit"`
	// Rate is how much one cluster's volumes together may read and write in a second, at least `8Mi`.
	Rate Bytes `json:"rate"`
}

func (c *checker) volumes(v Volumes) {
	c.require(v.Dir == "" || path.IsAbs(v.Dir), "volumes.dir", "expected an absolute path")
	c.require(v.Limit == 0 || v.Limit >= 16<<20, "volumes.limit", "expected 0, or at least 16Mi: write the size with its unit")
	c.require(v.Rate >= 8<<20, "volumes.rate", "expected at least 8Mi")
}
