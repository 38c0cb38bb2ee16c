//go:build linux

package controlplane

import (
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// SetLimits gives the instance limits of its own, which ApplyLimits and the next start put in force.
func (in *Instance) SetLimits(own api.ClusterLimits) { in.own.Store(&own) }

// Configured returns the appliance's configuration with the instance's own limits.
func (in *Instance) Configured() *config.Config {
	cfg, own := in.host.Config(), in.own.Load()
	if own == nil || *own == (api.ClusterLimits{}) {
		return cfg
	}
	cfg = new(*cfg)
	for setting, value := range map[*config.Bytes]*resource.Quantity{&cfg.Limits.Memory: own.Memory, &cfg.Limits.Storage: own.Storage, &cfg.Limits.WriteRate: own.WriteRate} {
		if value != nil {
			*setting = config.Bytes(value.Value())
		}
	}
	if own.CPUs != nil {
		cfg.Limits.CPUs = own.CPUs.AsApproximateFloat64()
	}
	return cfg
}
