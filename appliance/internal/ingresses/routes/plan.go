// Package routes decides what a cluster's Ingresses are served as: under which names, which path leads to which pods,
// and what each is told. It has no side effects.
package routes

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
)

const (
	// MaxNames is how many names one cluster has.
	MaxNames = 16
	// MaxPaths is how many paths one name has.
	MaxPaths = 256
	// maxWarnings is how many one Ingress gets.
	maxWarnings = 8
)

// Plan is what follows from a cluster's facts.
type Plan struct {
	// Sites has one for each label that is served.
	Sites    map[string]*Site
	Outcomes []Outcome
}

// Outcome is what becomes of one Ingress.
type Outcome struct {
	Ingress *networking.Ingress
	// Labels are those that it is served under, and Addresses what its status should have.
	Labels    []string
	Addresses []networking.IngressLoadBalancerIngress
	Warnings  []Warning
}

// Warning is an Event for an Ingress.
type Warning struct{ Reason, Message string }

// Warn adds a warning, unless the Ingress has it or has enough.
func (o *Outcome) Warn(reason, format string, args ...any) {
	if w := (Warning{reason, fmt.Sprintf(format, args...)}); len(o.Warnings) < maxWarnings && !slices.Contains(o.Warnings, w) {
		o.Warnings = append(o.Warnings, w)
	}
}

type serviceKey struct{ namespace, name string }

type portKey struct {
	serviceKey
	port string
}

type planner struct {
	Plan
	zone     Zone
	services map[serviceKey]Service
	slices   map[serviceKey][]Slice
	backends map[portKey]*Backend
}

// Decide makes the plan. Where Ingresses compete for a path or for the last name, the oldest wins.
func Decide(zone Zone, facts Facts) Plan {
	p := planner{
		Plan: Plan{Sites: map[string]*Site{}}, zone: zone,
		services: map[serviceKey]Service{}, slices: map[serviceKey][]Slice{}, backends: map[portKey]*Backend{},
	}
	for _, s := range facts.Services {
		p.services[serviceKey{s.Namespace, s.Name}] = s
	}
	for _, s := range facts.Slices {
		key := serviceKey{s.Namespace, s.Service}
		p.slices[key] = append(p.slices[key], s)
	}
	ours := map[string]bool{}
	for _, class := range facts.Classes {
		ours[class.Name], ours[""] = true, ours[""] || class.Default
	}
	for _, in := range slices.SortedFunc(slices.Values(facts.Ingresses), byAge) {
		o := Outcome{Ingress: in}
		if ours[ptr.Deref(in.Spec.IngressClassName, "")] {
			p.serve(&o)
		} else {
			// It may have been ours. What its own controller wrote stays.
			o.Addresses = slices.DeleteFunc(slices.Clone(in.Status.LoadBalancer.Ingress), func(a networking.IngressLoadBalancerIngress) bool {
				_, inZone := zone.labelOf(a.Hostname)
				return inZone
			})
		}
		p.Outcomes = append(p.Outcomes, o)
	}
	return p.Plan
}

func byAge(a, b *networking.Ingress) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
}

func (p *planner) serve(o *Outcome) {
	in := o.Ingress
	own := p.zone.Label(in.Namespace, in.Name)
	if in.Spec.DefaultBackend != nil {
		p.site(o, own)
	}
	for _, rule := range in.Spec.Rules {
		label, inZone := p.zone.labelOf(cmp.Or(rule.Host, p.zone.Host(own)))
		if !inZone {
			o.Warn("HostRefused", "%s is not a name of this cluster, so its rule is not served: leave the host out, or write it like %s",
				rule.Host, p.zone.Host("www-"+p.zone.Instance))
		} else if site := p.site(o, label); site != nil && rule.HTTP != nil {
			p.addPaths(o, site, rule.HTTP.Paths)
		}
	}
	for _, label := range o.Labels {
		if site := p.Sites[label]; in.Spec.DefaultBackend != nil && site.fallback == nil {
			site.fallback = p.backend(o, *in.Spec.DefaultBackend)
		}
		address := networking.IngressLoadBalancerIngress{Hostname: p.zone.Host(label)}
		if p.zone.Port != 443 {
			address.Ports = []networking.IngressPortStatus{{Port: p.zone.Port, Protocol: core.ProtocolTCP}}
		}
		o.Addresses = append(o.Addresses, address)
	}
}

// site gives an Ingress a label, or returns nil.
func (p *planner) site(o *Outcome, label string) *Site {
	if p.Sites[label] == nil {
		if len(p.Sites) >= MaxNames {
			o.Warn("TooManyNames", "%s is not served, since a cluster has at most %d names: let Ingresses share a host", p.zone.Host(label), MaxNames)
			return nil
		}
		p.Sites[label] = new(Site)
	}
	if !slices.Contains(o.Labels, label) {
		o.Labels = append(o.Labels, label)
	}
	return p.Sites[label]
}

func (p *planner) addPaths(o *Outcome, site *Site, paths []networking.HTTPIngressPath) {
	for _, written := range paths {
		next := path{text: written.Path, exact: ptr.Deref(written.PathType, "") == networking.PathTypeExact}
		if !next.exact {
			next.text = strings.TrimRight(next.text, "/")
		}
		switch {
		case len(site.paths) >= MaxPaths:
			o.Warn("TooManyPaths", "some paths are not served, since a name has at most %d", MaxPaths)
			return
		case slices.ContainsFunc(site.paths, func(other path) bool { return other.text == next.text && other.exact == next.exact }):
			o.Warn("PathTaken", "an earlier rule, perhaps of another Ingress, has the path %.200q on that host: remove one of them", written.Path)
		default:
			next.backend = p.backend(o, written.Backend)
			site.paths = append(site.paths, next)
		}
	}
}

// backend has no pods if it cannot be served. Its path is kept, so that those requests go to no other app.
func (p *planner) backend(o *Outcome, written networking.IngressBackend) *Backend {
	const reason = "BackendRefused"
	if written.Service == nil {
		o.Warn(reason, "only a Service can be a backend")
		return new(Backend)
	}
	key, wanted := serviceKey{o.Ingress.Namespace, written.Service.Name}, written.Service.Port
	service, found := p.services[key]
	switch {
	case !found:
		o.Warn(reason, "there is no Service %s in namespace %s", key.name, key.namespace)
	case service.External:
		o.Warn(reason, "Service %s is of type ExternalName, and only pods are served", key.name)
	default:
		for name, number := range service.Ports {
			if number == wanted.Number || name != "" && name == wanted.Name {
				return p.pods(portKey{key, name})
			}
		}
		o.Warn(reason, "Service %s has no TCP port %s", key.name, cmp.Or(wanted.Name, fmt.Sprint(wanted.Number)))
	}
	return new(Backend)
}

func (p *planner) pods(key portKey) *Backend {
	if p.backends[key] == nil {
		var pods []netip.AddrPort
		for _, slice := range p.slices[key.serviceKey] {
			if port, has := slice.Ports[key.port]; has {
				for _, address := range slice.Ready {
					pods = append(pods, netip.AddrPortFrom(address, port))
				}
			}
		}
		// An endpoint that moves between slices is in both for a moment.
		slices.SortFunc(pods, netip.AddrPort.Compare)
		p.backends[key] = &Backend{Pods: slices.Compact(pods)}
	}
	return p.backends[key]
}
