package tenant

// ClusterHeader has the UID of the cluster that a call means. The call fails if that was deleted, and touches no namesake.
const ClusterHeader = "Berth-Cluster"

// RunInput asks for a Job in the namespace default.
type RunInput struct {
	Cluster string   `json:"cluster"`
	Name    string   `json:"name"`
	Image   string   `json:"image"`
	Args    []string `json:"args,omitempty"`
}

// Workloads is what runs in a cluster, and where that is reached.
type Workloads struct {
	Jobs      []JobSummary `json:"jobs,omitempty"`
	Workloads []Workload   `json:"workloads,omitempty"`
	Addresses []Address    `json:"addresses,omitempty"`
	// Cut is true if the cluster has more of some kind.
	Cut bool `json:"cut,omitempty"`
}

// Object names one in a cluster.
type Object struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	CreatedAt string `json:"createdAt"`
}

// JobSummary is a Job without its pods.
type JobSummary struct {
	Object
	Phase string `json:"phase"`
}

// Workload counts the pods of a Deployment, a StatefulSet or a DaemonSet.
type Workload struct {
	Object
	Ready  int32 `json:"ready"`
	Wanted int32 `json:"wanted"`
}

// Address is an Ingress or a Service of type LoadBalancer.
type Address struct {
	Object
	// Hosts are those that an Ingress asks for.
	Hosts []string `json:"hosts,omitempty"`
	// At is empty while it is not served.
	At []string `json:"at,omitempty"`
}
