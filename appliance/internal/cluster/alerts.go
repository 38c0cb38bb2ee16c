//go:build linux

package cluster

// alerts returns what the operator should look into, beyond what the conditions say.
func (p *pass) alerts() (alerts []string) {
	return alerts
}
