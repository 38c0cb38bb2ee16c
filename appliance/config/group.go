package config

import (
	"net"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Group makes an appliance one of several that share their clusters through one external PostgreSQL.
type Group struct {
	// Name is the same on each appliance. It needs `postgres.url`, and cannot change after the first start.
	Name string `json:"name,omitempty"`
	// Address is where the others reach this appliance's clusters. Unset, that is `network.bind`, or else the host's address on its default
	// route.
	Address string `json:"address,omitempty"`
	// MaxClusters is how many clusters it is given while another has room. Unset, that is as many as its memory allows.
	MaxClusters *int `json:"maxClusters,omitempty"`
}

func (c *checker) group(g *Group, postgres Postgres) {
	if *g == (Group{}) {
		return
	}
	g.Name, g.Address = strings.ToLower(g.Name), strings.ToLower(g.Address)
	named, _ := regexp.MatchString(`^[a-z0-9][-a-z0-9]{0,31}$`, g.Name)
	c.require(named, "group.name", "expected up to 32 letters, digits and dashes, the same on each appliance")
	c.require(postgres.URL != "", "group.name", "a group shares an external PostgreSQL: set postgres.url")
	c.require(g.Address == "" || net.ParseIP(g.Address) != nil || len(validation.IsDNS1123Subdomain(g.Address)) == 0,
		"group.address", "%q is not a host name or an IP address: leave out any scheme and port", g.Address)
	c.require(g.MaxClusters == nil || *g.MaxClusters >= 0, "group.maxClusters", "expected 0 or more")
}
