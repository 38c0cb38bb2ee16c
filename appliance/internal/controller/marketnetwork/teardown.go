//go:build linux

package marketnetwork

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
)

// tearDown removes the apps, then the services and their database, and last the secrets.
func (p *pass) tearDown(ctx context.Context) error {
	network, status := p.network, &p.network.Status
	if !controllerutil.ContainsFinalizer(network, finalizer) {
		return nil
	}
	status.Phase, status.ObservedGeneration, status.Conditions = api.NetworkDeleting, network.Generation, nil
	var awaited []string
	// The apps need the services to end their contracts.
	if len(status.Apps) > 0 && p.provisioned() {
		if err := p.start(ctx); err != nil {
			awaited = append(awaited, fmt.Sprintf("the services (%v)", err))
		}
	}
	// A step that is over at once leads to the next.
	for count := -1; count != len(status.Apps); {
		count = len(status.Apps)
		for _, app := range leaveNext(slices.Clone(status.Apps), time.Since(network.DeletionTimestamp.Time)) {
			p.remove(ctx, app)
		}
	}
	if len(status.Apps) > 0 {
		for _, app := range status.Apps {
			if app.Phase == api.AppDeleting {
				awaited = append(awaited, strings.TrimSuffix(fmt.Sprintf("%s (%s)", app.Name, app.Message), " ()"))
			}
		}
		status.Message = "waiting for " + strings.Join(awaited, ", ")
		return p.save(ctx)
	}

	p.stop(domainOf(network.Name))
	if status.InstanceID != "" {
		err := p.Postgres.Drop(ctx, p.database())
		if err == nil {
			err = p.Vault.Delete(ctx, p.vaultPath("secrets"))
		}
		if err != nil {
			status.Message = fmt.Sprintf("waiting to erase the market's state: %v", err)
			return p.save(ctx)
		}
	}
	controllerutil.RemoveFinalizer(network, finalizer)
	if err := p.Objects.Update(ctx, network); err != nil {
		return fmt.Errorf("remove the finalizer: %w", err)
	}
	return nil
}
