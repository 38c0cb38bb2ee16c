//go:build linux

package records

import (
	"context"
	"fmt"
)

const addressesSchema = `
	CREATE TABLE hosts (host text PRIMARY KEY, instance text NOT NULL REFERENCES instances ON DELETE CASCADE, own_certificate boolean NOT NULL);
	CREATE TABLE ports (
		protocol text, port integer, instance text NOT NULL REFERENCES instances ON DELETE CASCADE, account text NOT NULL,
		service text NOT NULL, wanted integer NOT NULL, PRIMARY KEY (protocol, port));
	CREATE INDEX ON hosts (instance);
	CREATE INDEX ON ports (instance)`

// Host is a name that an Ingress holds.
type Host struct {
	Name string
	// OwnCertificate is true if its certificate is in a Secret of the cluster.
	OwnCertificate bool
}

// Hosts lists an instance's.
func (r *Records) Hosts(ctx context.Context, instance string) ([]Host, error) {
	return queryAll[Host](ctx, r, "read the host names", `SELECT host, own_certificate FROM hosts WHERE instance = $1 ORDER BY host`, instance)
}

// TakeHost gives an instance a host name, and reports false if another has it.
func (r *Records) TakeHost(ctx context.Context, instance string, host Host) (bool, error) {
	result, err := r.db.Exec(ctx, `INSERT INTO hosts VALUES ($1, $2, $3) ON CONFLICT (host) DO UPDATE SET own_certificate = $3 WHERE hosts.instance = $2`,
		host.Name, instance, host.OwnCertificate)
	if err != nil {
		return false, fmt.Errorf("record the host name: %w", err)
	}
	return result.RowsAffected() == 1, nil
}

// DropHost frees a host name of an instance.
func (r *Records) DropHost(ctx context.Context, instance, host string) error {
	return r.exec(ctx, "free the host name", `DELETE FROM hosts WHERE host = $1 AND instance = $2`, host, instance)
}

// Port is one of the appliance's that a Service holds.
type Port struct {
	// Protocol is TCP or UDP.
	Protocol          string
	Port              int
	Instance, Account string
	// Service is its namespace/name, and Wanted the port that its spec has.
	Service string
	Wanted  int
}

// Ports lists those of all instances.
func (r *Records) Ports(ctx context.Context) ([]Port, error) {
	return queryAll[Port](ctx, r, "read the Services' ports", `SELECT protocol, port, instance, account, service, wanted FROM ports`)
}

// TakePort fails if the port is taken.
func (r *Records) TakePort(ctx context.Context, p Port) error {
	return r.exec(ctx, "record the Service's port", `INSERT INTO ports VALUES ($1, $2, $3, $4, $5, $6)`, p.Protocol, p.Port, p.Instance, p.Account, p.Service, p.Wanted)
}

// DropPort frees one.
func (r *Records) DropPort(ctx context.Context, p Port) error {
	return r.exec(ctx, "free the Service's port", `DELETE FROM ports WHERE protocol = $1 AND port = $2 AND instance = $3`, p.Protocol, p.Port, p.Instance)
}
