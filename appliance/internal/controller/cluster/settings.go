//go:build linux

package cluster

import (
	"time"

	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// settingsOf returns what a cluster's processes are started with, of all that a change restarts them for.
func settingsOf(s *scope) kube.Settings {
	features := s.cluster.Spec.Features
	settings := kube.Settings{FeatureGates: features.FeatureGates, APIGroups: features.APIGroups, AdmissionPlugins: features.AdmissionPlugins}
	if s.cluster.Spec.ServiceAccountIssuer == "" {
		settings.PublishedIssuer = publishedAt(s)
	}
	return settings
}

// publishedAt returns where the cluster's discovery documents are served, or "".
func publishedAt(s *scope) string {
	if !s.cluster.Spec.PublishIssuer || s.instance.Port == 0 {
		return ""
	}
	return s.options.Endpoints.IssuerURL(s.cluster.HostLabel(), s.instance.Port)
}

// applyTrust tells the API proxy whom the cluster trusts, and who may trust it.
func applyTrust(s *scope) {
	trust := apiproxy.Trust{OIDC: s.cluster.Spec.OIDC}
	if s.cluster.Status.Issuer = publishedAt(s); s.cluster.Status.Issuer != "" && s.cluster.DeletionTimestamp == nil && !s.ownerRevoked {
		trust.Issuer, trust.PublishedAt = s.cluster.Spec.ServiceAccountIssuer, s.cluster.Status.Issuer
	}
	if err := s.hosted.Endpoint.Trust(trust); err != nil {
		s.alert("SignInFailed", err.Error())
	}
}

// restartIfOutdated stops processes that have other settings than the spec, for this reconcile to start again.
func (u *startup) restartIfOutdated(s *scope) {
	state := s.instance.State()
	if state.Starting != nil || len(state.Running) == 0 || s.instance.Rollout() != nil {
		return
	}
	// Only the status knows those of an adopted process.
	running := s.cluster.Status.Settings
	if state.Settings != nil {
		running = *state.Settings
	}
	if running == settingsOf(s).Digest() {
		return
	}
	s.hosted.Log.Info("restarting the control plane, since its settings have changed")
	s.pause()
	s.proxy.Drain(lifecycle.DrainTimeout)
	for began := time.Now(); s.proxy.Traffic().InFlight > 0 && time.Since(began) < lifecycle.DrainTimeout; {
		time.Sleep(drainInterval / 5)
	}
	s.instance.StopMembers()
	u.attempts, u.served = lifecycle.Attempts{}, false
}
