package lifecycle

// PlacementFacts say which appliance of a group runs a cluster. An appliance that stands alone is the holder of all, in epoch zero.
type PlacementFacts struct {
	// Self is this appliance, Holder the one that the group's database names, and Recorded the one in the cluster's status.
	Self, Holder, Recorded string
	// Instance is the cluster's, or empty if its object is gone. Epoch rises each time that it moves.
	Instance string
	Epoch    int64
	// LocalInstance and LocalEpoch are those of this daemon's last reconcile of that name, if there was one.
	LocalInstance string
	LocalEpoch    int64
}

// Placement is what an appliance does about a cluster before anything else.
type Placement struct {
	// Release ends what this daemon has of the local instance. Forget is set too if that is no cluster's any more.
	Release, Forget bool
	// Register makes a new local instance. TakeOver is set too if the cluster comes from another appliance.
	Register, TakeOver bool
	// Relay is true if another appliance runs the cluster. NotifyHolder is set too if that one may not know yet.
	Relay, NotifyHolder bool
}

// DecidePlacement is the table of takeovers.
func DecidePlacement(f PlacementFacts) (p Placement) {
	p.Forget = f.LocalInstance != "" && f.LocalInstance != f.Instance
	p.Release = p.Forget || f.LocalInstance != "" && f.LocalEpoch != f.Epoch
	if f.Instance == "" {
		return p
	}
	moved := f.Recorded != "" && f.Recorded != f.Holder
	p.Register = f.LocalInstance == "" || p.Release
	p.Relay = f.Holder != f.Self
	p.TakeOver = p.Register && moved && !p.Relay
	// A third appliance may have placed the cluster, in which case its new holder has seen no change.
	p.NotifyHolder = moved && p.Relay
	return p
}
