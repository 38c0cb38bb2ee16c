// Package routes decides what a cluster's Ingresses are served as: under which names, which path leads to which pods,
// and what each is told. It has no side effects.
package routes

import (
	"cmp"
	"fmt"
	"maps"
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

	guard *Guard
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
	hosts    map[string]error
	services map[serviceKey]Service
	slices   map[serviceKey][]Slice
	backends map[portKey]*Backend
}

// Decide makes the plan. Where Ingresses compete for a path or for the last name, the oldest wins.
func Decide(zone Zone, facts Facts) Plan {
	p := planner{
		Plan: Plan{Sites: map[string]*Site{}}, zone: zone, hosts: facts.Hosts,
		services: map[serviceKey]Service{}, slices: map[serviceKey][]Slice{}, backends: map[portKey]*Backend{},
	}
	for _, s := range facts.Services {
		p.services[serviceKey{s.Namespace, s.Name}] = s
	}
	for _, s := range facts.Slices {
		key := serviceKey{s.Namespace, s.Service}
		p.slices[key] = append(p.slices[key], s)
	}
	ours := classesOf(facts)
	var open []*Outcome
	var protected []*protectedPath
	p.Outcomes = make([]Outcome, len(facts.Ingresses))
	for i, in := range slices.SortedFunc(slices.Values(facts.Ingresses), byAge) {
		o := &p.Outcomes[i]
		switch o.Ingress = in; {
		case !ours[ptr.Deref(in.Spec.IngressClassName, "")]:
			// It may have been ours. What its own controller wrote stays.
			o.Addresses = slices.DeleteFunc(slices.Clone(in.Status.LoadBalancer.Ingress), func(a networking.IngressLoadBalancerIngress) bool {
				return a.Hostname == zone.Domain || strings.HasSuffix(a.Hostname, "."+zone.Domain)
			})
		case len(in.Annotations) > 0:
			if o.protect(facts.Secrets); o.guard != nil {
				open = append(open, o)
			}
			protected = append(protected, zone.protectedPaths(o)...)
		default:
			open = append(open, o)
		}
	}
	for _, o := range open {
		if len(protected) > maxProtected {
			o.Warn("TooManyPaths", "no Ingress is served while those that ask for protection have more than %d paths: delete some of them", maxProtected)
		} else {
			p.serve(o)
		}
	}
	p.withhold(protected)
	p.certify(facts.Secrets)
	return p.Plan
}

// protect gives an Ingress the guard that it asks for, or tells it why it is not served.
func (o *Outcome) protect(secrets map[SecretKey]Secret) {
	in := o.Ingress
	if !guarded(in.Annotations) {
		o.Warn(reasonProtected, "this Ingress is not served, since Berth cannot give the protection that it asks for with %.700s: "+
			"protect the app itself, and then remove the annotation", strings.Join(slices.Sorted(maps.Keys(in.Annotations)), ", "))
	} else if guard, err := newGuard(in.Annotations, secrets[passwordSecret(in.Namespace, in.Annotations)]); err != nil {
		o.Warn("ProtectionRefused", "this Ingress is not served, since %v", err)
	} else {
		o.guard = guard
	}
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
		if refused, asked := p.hosts[rule.Host]; !inZone && !asked {
			o.Warn("HostRefused", "%s is not served, since a cluster asks for at most %d names", rule.Host, 2*MaxNames)
		} else if refused != nil {
			o.Warn("HostRefused", "%v", refused)
		} else if site := p.site(o, label); site != nil && rule.HTTP != nil {
			p.addPaths(o, site, rule)
		}
	}
	for _, label := range o.Labels {
		if site := p.Sites[label]; in.Spec.DefaultBackend != nil && site.fallback == nil {
			site.fallback = &path{hostless: label == own}
			p.lead(o, site.fallback, in.Spec.DefaultBackend)
		}
		address := networking.IngressLoadBalancerIngress{Hostname: p.zone.Host(label)}
		// That is where the name's own DNS record must lead.
		if strings.Contains(label, ".") {
			address.Hostname = p.zone.Domain
		}
		if p.zone.Port != 443 {
			address.Ports = []networking.IngressPortStatus{{Port: p.zone.Port, Protocol: core.ProtocolTCP}}
		}
		if !slices.ContainsFunc(o.Addresses, func(a networking.IngressLoadBalancerIngress) bool { return a.Hostname == address.Hostname }) {
			o.Addresses = append(o.Addresses, address)
		}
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

func (p *planner) addPaths(o *Outcome, site *Site, rule networking.IngressRule) {
	for _, written := range rule.HTTP.Paths {
		next := pathOf(written)
		next.hostless = rule.Host == ""
		switch {
		case len(site.paths) >= MaxPaths:
			o.Warn("TooManyPaths", "some paths are not served, since a name has at most %d", MaxPaths)
			return
		case slices.ContainsFunc(site.paths, func(other *path) bool { return other.text == next.text && other.exact == next.exact }):
			o.Warn("PathTaken", "an earlier rule, perhaps of another Ingress, has the path %.200q on that host: remove one of them", written.Path)
		default:
			p.lead(o, next, &written.Backend)
			site.paths = append(site.paths, next)
		}
	}
}

// lead points a path of an Ingress at its backend.
func (p *planner) lead(o *Outcome, from *path, to *networking.IngressBackend) {
	from.outcome, from.service, from.backend = o, serviceOf(o.Ingress, to), new(*p.backend(o, *to))
	from.backend.Guard = o.guard
}

func serviceOf(in *networking.Ingress, backend *networking.IngressBackend) serviceKey {
	if backend == nil || backend.Service == nil {
		return serviceKey{}
	}
	return serviceKey{in.Namespace, backend.Service.Name}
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
	case service.Protection != "":
		o.Warn(reasonProtected, "Service %s is not served, since Berth cannot give the protection that it asks for with %s", key.name, service.Protection)
		return &Backend{Protected: true}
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
		p.backends[key] = &Backend{Pods: slices.Compact(pods), HTTP2: slices.Contains(p.services[key.serviceKey].HTTP2, key.port)}
	}
	return p.backends[key]
}
