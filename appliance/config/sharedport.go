package config

// SharedPort is one port for every cluster, every Ingress and the gateway, which are told apart by TLS server name.
type SharedPort struct {
	// URL is the origin of the gateway. Clusters and Ingresses have names one label below it.
	URL string `json:"url,omitempty"`
}

func (c *checker) sharedPort(*SharedPort, Links) {}
