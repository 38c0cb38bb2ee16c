package recipe

import (
	"hash/fnv"
	"math"
	"time"
)

// Facts are what a refresh depends on.
type Facts struct {
	Now time.Time
	// Ready is true if the last refresh succeeded, and RefreshedAt is when one last did.
	Ready       bool
	RefreshedAt time.Time
	// Intact is true if the Secret holds what the last refresh wrote.
	Intact bool
	// Edited is true if the ExternalSecret's spec, labels or annotations have changed since.
	Edited bool
	// Written is true if one of its keys in the vault may have changed since.
	Written bool
}

// Interval returns the time between refreshes, or zero if time calls for none.
func (r *Recipe) Interval() time.Duration {
	if r.Target.Immutable || r.RefreshPolicy != "" && r.RefreshPolicy != "Periodic" {
		return 0
	}
	interval, err := time.ParseDuration(r.RefreshInterval)
	switch {
	case err != nil:
		return defaultInterval
	case interval == 0:
		return 0
	}
	return max(interval, minInterval)
}

// Due reports whether the vault should be read now.
func (r *Recipe) Due(f Facts) bool {
	interval := r.Interval()
	switch {
	case f.RefreshedAt.IsZero() || !f.Intact:
		return true
	case interval == 0:
		return f.Edited && r.RefreshPolicy == "OnChange" && !r.Target.Immutable
	}
	age := f.Now.Sub(f.RefreshedAt)
	return !f.Ready || f.Edited || f.Written || age >= interval || age < 0
}

// Keys is a set of keys in the vault that may hold more than was put in. Two sets that share a key share a bit.
type Keys uint64

// AllKeys holds every key.
const AllKeys Keys = math.MaxUint64

// KeySet returns the set with one key.
func KeySet(key string) Keys {
	sum := fnv.New32a()
	sum.Write([]byte(key))
	return 1 << (sum.Sum32() % 64)
}

// Reads returns the keys that the Secret depends on.
func (r *Recipe) Reads() (keys Keys) {
	for _, d := range r.Data {
		keys |= KeySet(vaultKey(d.RemoteRef.Key))
	}
	for _, b := range r.DataFrom {
		if b.Extract == nil {
			return AllKeys
		}
		keys |= KeySet(vaultKey(b.Extract.Key))
	}
	return keys
}
