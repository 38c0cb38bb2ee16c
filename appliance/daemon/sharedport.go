//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/ingresses"
	"github.com/berth/berth/components/ingress"
)

func publicOf(s config.SharedPort) ingress.Public {
	return ingress.Public{URL: s.URL, Listen: s.Listen, CertFile: s.CertFile, KeyFile: s.KeyFile, ACMEDirectory: s.ACMEDirectory}
}

// checkSharedPort refuses what package config cannot judge.
func checkSharedPort(s config.SharedPort) error {
	if s.URL == "" {
		return nil
	}
	if err := publicOf(s).CheckDomain(); err != nil {
		return fmt.Errorf("sharedPort: %w", err)
	}
	return nil
}

// trySharedPort also refuses bad certificate files, which stop no start: clusters do without them.
func (d *daemon) trySharedPort(next config.SharedPort) error {
	running := d.cfg.Load().SharedPort
	if err := checkSharedPort(next); err != nil || next.URL == "" || next == running {
		return err
	}
	err := publicOf(next).CheckFiles()
	if err == nil && (!next.Dispatcher || next.Listen != "") {
		err = d.links.fronts.TryListen(publicOf(next))
	}
	if err != nil {
		return fmt.Errorf("sharedPort: %w", err)
	}
	return nil
}

// openSharedPort sets d.links.shared and d.links.ingresses, if the configuration asks for it.
func (d *daemon) openSharedPort(ctx context.Context) (err error) {
	switch s := d.cfg.Load().SharedPort; {
	case s.URL == "":
		return nil
	case s.Dispatcher:
		node, errLink := d.link(ctx)
		if errLink != nil {
			return errLink
		}
		d.links.shared, err = d.links.fronts.CarryDomain(publicOf(s), node, *node.Ticket().Relay)
	default:
		d.links.shared, err = d.links.fronts.OpenDomain(publicOf(s))
	}
	if err != nil {
		return fmt.Errorf("sharedPort: %w", err)
	}
	d.onStop(func() error {
		d.links.shared.Close()
		return nil
	})
	d.links.ingresses, err = ingresses.New(d.links.shared)
	return err
}

// sharedSite returns the site of the shared port's own name.
func (d *daemon) sharedSite(ctx context.Context) (*ingress.Site, error) {
	if d.links.shared == nil {
		return nil, errors.New("this Berth has no shared port: set sharedPort in its configuration and restart it, or give the endpoint a url")
	}
	site, err := d.links.shared.Open(ctx)
	if err != nil {
		return nil, fmt.Errorf("sharedPort: %w", err)
	}
	return site, nil
}

func (d *daemon) sharedPortChecks() []api.Check {
	if d.links.shared == nil {
		return nil
	}
	detail := d.links.shared.Origin("")
	if d.cfg.Load().SharedPort.Dispatcher {
		detail += ", carried by the dispatcher"
	}
	return []api.Check{check("shared port", detail, d.links.shared.Err())}
}
