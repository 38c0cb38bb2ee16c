//go:build linux

package cluster

import (
	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/kubeversion"
)

// resolveVersion chooses the patch of a minor version. The status keeps the choice, and the spec stays as it was written, so that
// applying the same manifest again moves nothing.
func (o *Options) resolveVersion(wanted string) (string, error) {
	if !api.IsMinor(wanted) {
		return wanted, nil
	}
	return kubeversion.Resolve(wanted, o.Versions().Versions()...)
}

// versionAlert returns "" if the cluster's version is supported, or the cluster is on its way out.
func versionAlert(s *scope) string {
	c, now := s.cluster, s.options.Clock.Now()
	if c.DeletionTimestamp != nil {
		return ""
	}
	// A cluster without processes has no other reason for a reconcile on that day.
	if left := kubeversion.Ends(c.Status.Version).Sub(now); left > 0 {
		s.status.requeue(left)
	}
	name := c.Name
	if c.Spec.Account != "" {
		name += " --owner " + c.Spec.Account
	}
	return kubeversion.Alert(name, c.Status.Version, now)
}
